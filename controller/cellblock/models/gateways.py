"""How the gateway stands, and what a model should know of the sandbox."""

from typing import Literal

from pydantic import Field

from cellblock.models.base import Response


class GatewayStatus(Response):
    """Whether the workspace has a gateway, and what it can do. Asking starts none."""

    running: bool
    has_other_settings: bool = Field(
        False, description="It was started under other settings, so a call would start another."
    )
    backend: str
    workspace: str
    url: str | None
    capabilities: list[str]
    landlock: int = Field(description="The version that the host has, or 0.")


class Description(Response):
    """The limits and rules in force, from which the tools' descriptions are written."""

    contained: bool | None = Field(description="Null for an external gateway that is not up.")
    tool_mode: Literal["both", "ipy-only", "bash-only"]
    fallback: str | None = Field(description="Why Python is not offered, though it was asked for.")
    kernel_mode: Literal["session", "per-call"]
    timeout: float
    max_output_bytes: int
    allow_hosts: list[str]
    hidden: list[str] = Field(description="Paths that read as empty; at most 20.")
    hidden_because: dict[str, str] = Field({}, description="Why each of them is hidden.")
    review: list[str] = Field([], description="Top-level paths whose changes are held; at most 20.")
    direct: list[str] = Field([], description="Folders that are mounted as they are.")
    read_only: list[str] = Field([], description="Paths that code cannot change; at most 20.")
    workspace_alias: str | None = Field(None, description="Where else code finds /workspace.")
    packages: list[str] = Field([], description="Those that the settings add to the image.")
    memory: int | None = Field(None, description="Bytes, for all sessions together.")
    helpers: str
