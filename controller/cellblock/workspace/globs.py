"""Lists of globs over workspace paths, read much as git reads `.gitignore`."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from cellblock.errors import InvalidSetting
from cellblock.workspace.opener import Parts, within


def fold(name: str) -> str:
    """On macOS `.GIT` opens `.git`, and an accent has two spellings, so no rule may tell."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


class Globs:
    def __init__(self, root: Path, globs: Iterable[str]) -> None:
        self._rules = [_parse(root, glob) for glob in globs][::-1]
        self._names = {pattern[-1] for pattern, _ in self._rules if pattern}
        wild = "|".join(map(fnmatch.translate, filter(_is_wild, self._names)))
        self._wild = re.compile(wild or "(?!)").match

    def may_match(self, name: str) -> bool:
        """A quick test of a path's last name, which rules out nearly every file in a tree."""
        return name in self._names or self._wild(name) is not None

    def decide(self, parts: Parts) -> bool | None:
        """What the last glob that matches these folded names says, or None if none does."""
        if parts and not self.may_match(parts[-1]):
            return None
        return next((holds for pattern, holds in self._rules if _matches(pattern, parts)), None)


def _parse(root: Path, glob: str) -> tuple[Parts, bool]:
    text = glob.removeprefix("!")
    anchored = "/" in text.rstrip("/") or text in (".", "./", "/")
    inside = within(root, text)
    names = fold(text if inside is None else inside).split("/")
    if not text or ".." in names or text.startswith("~/"):
        raise InvalidSetting(
            f"Bad setting: the glob {glob!r} should name something inside the workspace, "
            "such as data, *.csv or config/keys."
        )
    pattern = tuple(name for name in names if name not in ("", "."))
    return pattern if anchored else ("**", *pattern), text == glob


def _is_wild(name: str) -> bool:
    return "*" in name or "?" in name or "[" in name


def _matches(pattern: Parts, parts: Parts) -> bool:
    if not pattern:
        return not parts
    if pattern[-1] == "**":
        ends = range(len(parts) + 1)
        return any(_matches(pattern[:-1], parts[:end]) for end in ends)
    if not parts:
        return False
    name, glob = parts[-1], pattern[-1]
    same = name == glob or (_is_wild(glob) and fnmatch.fnmatchcase(name, glob))
    return same and _matches(pattern[:-1], parts[:-1])
