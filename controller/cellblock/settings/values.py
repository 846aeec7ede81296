"""The kinds of value that a setting can have, each read as people type it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from cellblock.settings.lists import split_list


class Group(BaseModel):
    """The settings of one concern. `Settings` inherits every group, so all names stay flat."""

    # Only `Settings` is ever validated, so a group's own schema would be wasted at each start.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def _listed(value: Any) -> Any:
    return split_list(value) if isinstance(value, str) else value


def _size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", value.strip().lower())):
        raise ValueError("should be a number of bytes, or a size such as 512m or 4g")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def shaped(pattern: str, accepts: str) -> AfterValidator:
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
HttpUrl = Annotated[str, _url("http", "https")]
GatewayUrl = Annotated[str, _url("http", "https", "unix")]
Token = Annotated[str, AfterValidator(_token)]
Module = Annotated[str, shaped(r"\w+(\.\w+)*", "a module's name, such as scipy.stats")]
Package = Annotated[
    str,
    shaped(
        r"[A-Za-z0-9][\w.-]*(\[[\w,.-]+\])?( *(===?|[<>]=?|[~!]=) *[\w.*+!-]+ *,?)*",
        "a package's name with an optional version, such as polars or scipy>=1.14",
    ),
]
DebianPackage = Annotated[
    str,
    shaped(
        r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](=[0-9][A-Za-z0-9+.:~-]*)?",
        "a Debian package's name with an optional version, such as graphviz or jq=1.7.1-6",
    ),
]
Host = Annotated[
    str,
    shaped(
        r"(\*\.(?=[^.]+\.))?([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)*"
        r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
        r"(:([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?",
        "a host with an optional port, such as example.org, *.example.org or 192.0.2.7:8080",
    ),
]
