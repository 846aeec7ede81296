"""Which of the host's environment variables a kernel may see."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

_ANYWHERE = re.compile(r"LANG|LANGUAGE|TZ|(LC|XDG|PI)_\w*")
_ON_THE_HOST = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|COLORTERM|TMPDIR|TEMP|TMP|VIRTUAL_ENV|CONDA_PREFIX"
    r"|CONDA_DEFAULT_ENV|PYTHONPATH|(DY)?LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)"
)
_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|PWD|COOKIE|CREDENTIAL|AUTH|BEARER|JWT|PRIVATE|GATEWAY_URL|_(PAT|DSN)$",
    re.IGNORECASE,
)
_URL_WITH_A_LOGIN = re.compile(r"://[^/@\s]+@")
_HOST_PATH = re.compile(r"(^|:)(/(?!/)|~)")


def filtered(
    environment: Mapping[str, str], pass_env: Collection[str] = (), *, on_the_host: bool
) -> dict[str, str]:
    def is_allowed(name: str, value: str) -> bool:
        if (
            _SECRET_NAME.search(name)
            or _URL_WITH_A_LOGIN.search(value)
            or name == "PI_SESSION_FILE"
        ):
            return False
        if on_the_host:
            return bool(_ANYWHERE.fullmatch(name) or _ON_THE_HOST.fullmatch(name))
        return bool(_ANYWHERE.fullmatch(name)) and not _HOST_PATH.search(value)

    if "TZ" in environment and not on_the_host:
        environment = {**environment, "TZ": _portable_time_zone(environment["TZ"])}
    return {
        name: value
        for name, value in environment.items()
        if name in pass_env or is_allowed(name, value)
    }


def _portable_time_zone(zone: str) -> str:
    """TZ may name a file of the host's, such as `:/etc/localtime`, which the sandbox lacks."""
    name = zone.removeprefix(":")
    if not name.startswith("/"):
        return name.removeprefix("posix/")
    path = os.path.realpath(name)
    if in_the_database := re.search(r"/zoneinfo[^/]*/(?:posix/)?(.+)", path):
        return in_the_database[1]
    with suppress(OSError, ValueError):
        content = Path(path).read_bytes()
        if content.startswith(b"TZif"):  # Its last line is the rule that is in force now.
            return content.splitlines()[-1].decode("ascii")
    return "UTC"  # As on the host, when the file is missing or is no time zone.
