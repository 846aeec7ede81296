"""Which of the host's environment variables a kernel may see."""

import re
from collections.abc import Collection, Mapping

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

    return {
        name: value
        for name, value in environment.items()
        if name in pass_env or is_allowed(name, value)
    }
