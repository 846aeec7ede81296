"""Settings: keywords, then `CELLBLOCK_*` variables, then `config.toml`; never the workspace."""

import difflib
import json
import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from cellblock.errors import InvalidSetting, explain

# The defaults of `mcp` and `repl`: people pause, and expect their variables to be there afterwards.
FOR_PEOPLE: dict[str, Any] = {"idle_timeout": 3600}
XCSH_VARIABLES = {
    "PI_PYTHON_GATEWAY_URL": "gateway_url",
    "PI_PYTHON_GATEWAY_TOKEN": "gateway_token",
    "PI_PY": "tool_mode",
    "PI_PYTHON_SKIP_CHECK": "skip_check",
    "PI_PYTHON_IPC_TRACE": "ipc_trace",
    "PI_DEBUG_STARTUP": "debug_startup",
}
XCSH_TOOL_MODES = {
    "0": "bash-only",
    "bash": "bash-only",
    "1": "ipy-only",
    "py": "ipy-only",
    "mix": "both",
    "both": "both",
}


def _listed(value: Any) -> Any:
    """People type `a,b`. A comma before a comparison belongs to a version range: `a>=1,<2`."""
    if not isinstance(value, str):
        return value
    if re.match(r'\s*\[\s*["\]]', value):
        return json.loads(value)
    items = re.split(r",(?!\s*(?:[<>=~]|!=))(?![^\[]*\])", value)
    return [item.strip() for item in items if item.strip()]


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", value.strip().lower())):
        raise ValueError("should be a number of bytes, or a size such as 512m or 4g")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _shaped(pattern: str, accepts: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} should be {accepts}")
        return value

    return AfterValidator(check)


def _token(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value):
        raise ValueError("should be printable ASCII with no spaces")
    return value


def _url(*schemes: str) -> AfterValidator:
    def check(value: str) -> str:
        place: object = None
        with suppress(ValueError):
            url = urlsplit(value)
            place = url.hostname and url.port != 0
            if url.scheme == "unix":
                place = url.path.startswith("/") and not url.netloc
        if not place or url.scheme not in schemes or re.search(r"\s", value):
            starts = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"should be a URL that starts {starts}, such as http://127.0.0.1:8888")
        if url.query or url.fragment or "@" in url.netloc:
            raise ValueError("should hold no query or credential; the token is its own setting")
        return value.rstrip("/")

    return AfterValidator(check)


Listed = BeforeValidator(_listed)
Size = Annotated[int, BeforeValidator(_size)]
Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).resolve())]
Token = Annotated[str, AfterValidator(_token)]
Module = Annotated[str, _shaped(r"\w+(\.\w+)*", "a module's name, such as scipy.stats")]
Package = Annotated[
    str,
    _shaped(
        r"[A-Za-z0-9][\w.-]*(\[[\w,.-]+\])?( *(===?|[<>]=?|[~!]=) *[\w.*+!-]+ *,?)*",
        "a package's name with an optional version, such as polars or scipy>=1.14",
    ),
]
Host = Annotated[
    str,
    _shaped(
        r"(\*\.(?=[^.]+\.))?([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)*"
        r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
        r"(:([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?",
        "a host with an optional port, such as example.org, *.example.org or 192.0.2.7:8080",
    ),
]


class Settings(BaseModel):
    """docs/settings.md describes each field."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    home: Folder = Field(Path("~/.cellblock"), validate_default=True)
    workspace: Folder = Field(Path(), validate_default=True)

    backend: Literal["docker", "external", "local"] = "docker"
    gateway_url: Annotated[str, _url("http", "https", "unix")] | None = None
    gateway_token: Token | None = Field(None, repr=False)
    gateway_route: Literal["auto", "socket", "exec"] = "auto"
    gateway_idle_timeout: PositiveFloat = 1800
    shared_gateway: bool = True

    base_image: str = "debian:trixie-slim"
    image: str | None = None
    packages: Annotated[list[Package], Listed] = []
    preload: Annotated[list[Module], Listed] = ["numpy", "pandas", "matplotlib.pyplot"]

    read_only: Annotated[list[str], Listed] = []
    hide: Annotated[list[str], Listed] = []
    mounts: Annotated[list[str], Listed] = []
    pass_env: Annotated[list[str], Listed] = []
    allow_hosts: Annotated[list[Host], Listed] = []
    memory: Size = Field(4 << 30, ge=256 << 20)
    tmp_size: Size = Field(1 << 30, ge=16 << 20)
    cpus: PositiveFloat = 2
    pids: int = Field(2048, ge=64)
    runtime: str | None = None

    kernel_mode: Literal["session", "per-call"] = "session"
    tool_mode: Literal["both", "ipy-only", "bash-only"] = "both"
    timeout: PositiveFloat = 30
    interrupt_grace: PositiveFloat = 2
    start_timeout: PositiveFloat = 60
    queue_timeout: PositiveFloat = 600
    max_sessions: PositiveInt = 4
    idle_timeout: PositiveFloat = 300
    sweep_interval: PositiveFloat = 30
    heartbeat_interval: PositiveFloat = 5
    rescue: bool = True
    max_checkpoints: NonNegativeInt = 8

    max_output_bytes: Size = Field(50 << 10, ge=256)
    max_media_bytes: Size = Field(4 << 20, ge=0)
    max_artifact_bytes: Size = Field(1 << 30, ge=1024)
    max_store_bytes: Size = Field(10 << 30, ge=1024)
    artifact_days: PositiveFloat = 30

    url: Annotated[str, _url("http", "https")] | None = None
    token: Token | None = Field(None, repr=False)
    server_hosts: Annotated[list[str], Listed] = []

    skip_check: bool = False
    ipc_trace: bool = False
    debug_startup: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.shared_gateway:
            raise ValueError("Shared Python gateway required; local gateways are disabled")
        if self.backend == "external" and not self.gateway_url:
            raise ValueError("backend: 'external' needs gateway_url")
        return self

    @classmethod
    def load(cls, defaults: dict[str, Any] | None = None, /, **keywords: Any) -> Self:
        """Read every source. `defaults` are a front door's own, and yield to all the others."""
        given = _environment() | {key: val for key, val in keywords.items() if val is not None}
        home = Path(os.path.expanduser(str(given.get("home", cls.model_fields["home"].default))))
        values = (defaults or {}) | _config_file(home / "config.toml") | given
        for name in sorted(values.keys() - cls.model_fields.keys()):
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            advice = f"Did you mean {close[0]!r}? " if close else ""
            raise InvalidSetting(
                f"Unknown setting {name!r}. {advice}The settings are: {', '.join(cls.model_fields)}"
            )
        if values.get("gateway_url"):
            values.setdefault("backend", "external")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InvalidSetting(f"Bad setting: {explain(error)}") from None

    def timeout_for(self, asked: float | None) -> float:
        return min(max(self.timeout if asked is None else asked, 1), 600)


def _environment() -> dict[str, Any]:
    """An empty variable counts as unset, which is what compose makes of a missing one."""
    variables = {name: text.strip() for name, text in os.environ.items()}
    found = {name: text for var, name in XCSH_VARIABLES.items() if (text := variables.get(var))}
    if mode := found.get("tool_mode"):
        if mode.lower() not in XCSH_TOOL_MODES:
            raise InvalidSetting(
                f"Bad setting: PI_PY should be one of {', '.join(XCSH_TOOL_MODES)}"
            )
        found["tool_mode"] = XCSH_TOOL_MODES[mode.lower()]
    for name in Settings.model_fields:
        if text := variables.get(f"CELLBLOCK_{name.upper()}"):
            found[name] = text
    return found


def _config_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InvalidSetting(f"Cannot read the settings in {path}: {error}") from None
    if "home" in values:
        raise InvalidSetting(f"`home` says where {path} is, so set it as CELLBLOCK_HOME instead.")
    return values
