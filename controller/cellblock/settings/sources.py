"""Where settings are read from, beside keywords. Never the workspace, which code can write."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from pydantic_settings import EnvSettingsSource
from typing_extensions import override

from cellblock.errors import InvalidSetting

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


class Variables(EnvSettingsSource):
    """`CELLBLOCK_*`. An empty one counts as unset, which is what compose makes of a missing one."""

    @override
    def prepare_field_value(
        self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool
    ) -> str | None:
        # A list stays text here, since its own validator takes `a,b` as well as JSON.
        return (value or "").strip() or None


def xcsh_variables() -> dict[str, Any]:
    """The settings that the xcsh agent's variables stand for."""
    found = {}
    for variable, name in XCSH_VARIABLES.items():
        text = os.environ.get(variable, "").strip()
        if text:
            found[name] = text
    if "tool_mode" in found:
        mode = found["tool_mode"].lower()
        if mode not in XCSH_TOOL_MODES:
            raise InvalidSetting(
                f"Bad setting: PI_PY should be one of {', '.join(XCSH_TOOL_MODES)}"
            )
        found["tool_mode"] = XCSH_TOOL_MODES[mode]
    return found


def config_file(home: object) -> dict[str, Any]:
    """What `config.toml` in `home` says. The library's own reader refuses a byte-order mark."""
    path = Path(os.path.expanduser(str(home)), "config.toml")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InvalidSetting(f"Cannot read the settings in {path}: {error}") from None
    if "home" in values:
        raise InvalidSetting(f"`home` says where {path} is, so set it as CELLBLOCK_HOME instead.")
    return values
