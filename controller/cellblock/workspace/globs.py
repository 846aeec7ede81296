"""Lists of globs over workspace paths, read much as git reads `.gitignore`."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from cellblock.errors import InvalidSetting
from cellblock.workspace.opener import Parts, within

MAX_ALTERNATIVES = 1000


def fold(name: str) -> str:
    """On macOS `.GIT` opens `.git`, and an accent has two spellings, so no rule may tell."""
    return name.lower() if name.isascii() else _fold_unicode(name)


def _fold_unicode(name: str) -> str:
    # HFS+ also skips these joiners and marks of direction when it compares names.
    visible = re.sub("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]", "", name)
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", visible).casefold())


def folded(parts: Parts) -> Parts:
    return tuple(map(fold, parts))


class Globs:
    """The last glob that matches a path decides, and `!` before a glob means "not this"."""

    def __init__(self, root: Path, globs: Iterable[str]) -> None:
        self._rules = [_parse(root, each) for glob in globs for each in _expand(glob)][::-1]
        self._names = {pattern[-1] for pattern, _ in self._rules if pattern}
        fixed_parts = [re.split(r"[*?\[].*[*?\]]|[*?\[]", name) for name in self._names]
        wild = [parts for parts in fixed_parts if len(parts) > 1]
        self._starts = tuple({parts[0] for parts in wild if parts[0]})
        self._ends = tuple({parts[-1] for parts in wild if not parts[0] and parts[-1]})
        others = [name for name in self._names if name[0] in "*?[" and name[-1] in "*?[]"]
        self._others = re.compile("|".join(map(fnmatch.translate, others)) or "(?!)").match

    def _may_match(self, name: str) -> bool:
        """A quick test of a path's last name, which rules out nearly every file in a tree."""
        return (
            name in self._names
            or name.startswith(self._starts)
            or name.endswith(self._ends)
            or self._others(name) is not None
        )

    def decide(self, parts: Parts) -> bool | None:
        """What the last glob that matches these folded names says, or None if none does."""
        if parts and not self._may_match(parts[-1]):
            return None
        return next((holds for pattern, holds in self._rules if _matches(pattern, parts)), None)

    def reaches_into(self, folder: Parts) -> bool:
        """Whether a glob names something by a path that leads through this folded folder."""
        starts = (
            pattern[:end]
            for pattern, holds in self._rules
            for end in range(1, len(pattern))
            if holds and pattern[:end] != ("**",)
        )
        return any(_matches(start, folder) for start in starts)


def _expand(glob: str) -> list[str]:
    """`*.{yml,yaml}` is two globs. Braces with no comma are part of a name, as in a shell."""
    expanded, pending = [], [glob]
    while pending:
        text = pending.pop()
        choice = re.search(r"\{([^{}]*,[^{}]*)\}", text)
        if choice is None:
            expanded.append(text)
        else:
            before, after = text[: choice.start()], text[choice.end() :]
            pending += [before + each.strip() + after for each in choice[1].split(",")]
        if len(expanded) + len(pending) > MAX_ALTERNATIVES:
            raise _bad(glob, f"has more than {MAX_ALTERNATIVES} alternatives")
    return expanded


def _parse(root: Path, glob: str) -> tuple[Parts, bool]:
    is_lifted = glob.strip().startswith("!")
    text = glob.strip().removeprefix("!").strip()
    if "\\" in text:
        raise _bad(glob, "has a backslash. Put / between folders, and write a literal * as [*]")
    if text.count("{") != text.count("}"):
        raise _bad(glob, "has a brace with no partner")
    anchored = "/" in text.rstrip("/") or text in (".", "./", "/")
    inside = within(root, text)
    names = fold(text if inside is None else inside).split("/")
    if not text or ".." in names or text.startswith("~/"):
        raise _bad(
            glob, "should name something inside the workspace, such as data, *.csv or config/keys"
        )
    pattern = tuple(name for name in names if name not in ("", "."))
    return pattern if anchored else ("**", *pattern), not is_lifted


def _bad(glob: str, fault: str) -> InvalidSetting:
    return InvalidSetting(f"Bad setting: the glob {glob!r} {fault}.")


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
