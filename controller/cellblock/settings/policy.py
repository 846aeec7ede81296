"""What sandboxed code may reach and use up."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from cellblock.settings.values import Group, Host, Listed, Size


class PolicySettings(Group):
    """The limits are the container's, and so all of its sessions share them."""

    mounts: Annotated[list[str], Listed] = []
    pass_env: Annotated[list[str], Listed] = []
    allow_hosts: Annotated[list[Host], Listed] = []
    memory: Size = Field(4 << 30, ge=256 << 20)
    tmp_size: Size = Field(1 << 30, ge=16 << 20)
    cpus: PositiveFloat = 2
    pids: int = Field(2048, ge=64)
    runtime: str | None = None
