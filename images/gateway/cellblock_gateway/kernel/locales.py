"""Makes the host's locale variables work here, where an unknown name would mean ASCII."""

import locale
import os
from collections.abc import Iterable

CATEGORIES = (
    *("ALL", "ADDRESS", "COLLATE", "CTYPE", "IDENTIFICATION", "MEASUREMENT", "MESSAGES"),
    *("MONETARY", "NAME", "NUMERIC", "PAPER", "TELEPHONE", "TIME"),
)
VARIABLES = {"LANG", *(f"LC_{category}" for category in CATEGORIES)}


def adopt(changed_variables: Iterable[str]) -> None:
    """Leave this process as if it had started with them, each naming a locale that exists."""
    changed = VARIABLES.intersection(changed_variables)
    for name in changed:
        os.environ[name] = _nearest(os.environ[name])
    if changed:
        locale.setlocale(locale.LC_CTYPE, "")


def _nearest(name: str) -> str:
    """macOS has names that Linux lacks, such as `UTF-8`, and `en_DE.UTF-8` for any pair."""
    language = name.partition("_")[0]
    in_its_main_country = locale.normalize(language).partition(".")[0] + ".UTF-8"
    for candidate in (name, in_its_main_country):
        if candidate == "" or _exists(candidate):  # An empty variable counts as unset.
            return candidate
    return "C.UTF-8"


def _exists(name: str) -> bool:
    try:
        locale.setlocale(locale.LC_CTYPE, name)
    except (locale.Error, ValueError):
        return False
    return True
