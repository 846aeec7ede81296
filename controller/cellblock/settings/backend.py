"""Which gateway runs the code, and how it is reached."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from cellblock.settings.values import GatewayUrl, Group, Token


class BackendSettings(Group):
    """The backend, and the address, token and lifetime of its gateway."""

    backend: Literal["docker", "external", "local"] = "docker"
    gateway_url: GatewayUrl | None = None
    gateway_token: Token | None = Field(None, repr=False)
    gateway_route: Literal["auto", "socket", "exec"] = "auto"
    gateway_idle_timeout: PositiveFloat = 1800
    shared_gateway: bool = True
    skip_check: bool = False

    @model_validator(mode="before")
    @classmethod
    def _url_implies_external(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("gateway_url"):
            return {"backend": "external"} | values
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.shared_gateway:
            raise ValueError("Shared Python gateway required; local gateways are disabled")
        if self.backend == "external" and not self.gateway_url:
            raise ValueError("backend: 'external' needs gateway_url")
        return self
