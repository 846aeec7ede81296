"""Two versions of a path as a unified diff, in time that grows with their size and no faster."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher

from cellblock.workspace.versions import ABSENT, Version

# Between two lines that occur once on each side, difflib gets at most this many pairs of lines.
MAX_COMPARED_PAIRS = 40_000
_GIT_TYPES = {"file": 0o100000, "symlink": 0o120000, "folder": 0o040000}
# What could hide or reorder text on a reviewer's screen. A carriage return may end a line.
_UNSHOWABLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)"
)


def unified(path: str, old: Version, new: Version) -> Iterator[str]:
    """The lines that `git diff` would print. A file with no `data` is only described."""
    if old.is_same(new):
        return
    yield f"diff --git a/{path} b/{path}\n"
    if old == ABSENT:
        yield f"new file mode {_mode(new)}\n"
    elif new == ABSENT:
        yield f"deleted file mode {_mode(old)}\n"
    elif _mode(old) != _mode(new):
        yield f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
    before, after = _content(old), _content(new)
    if before is None or after is None:
        yield f"Content not shown: {old.size:,} bytes before, {new.size:,} after.\n"
    elif before != after and (b"\0" in before or b"\0" in after):
        yield f"Binary files differ: {old.size:,} bytes before, {new.size:,} after.\n"
    elif before != after:
        end = "\t\n" if " " in path else "\n"  # Or `patch` would stop reading at the space.
        yield "--- /dev/null\n" if old == ABSENT else f"--- a/{path}{end}"
        yield "+++ /dev/null\n" if new == ABSENT else f"+++ b/{path}{end}"
        yield from _hunks(_lines(before), _lines(after))


def _mode(version: Version) -> str:
    return f"{_GIT_TYPES.get(version.kind, 0) | version.mode:06o}"


def _content(version: Version) -> bytes | None:
    if version.kind == "file":
        return version.data
    return (version.target or "").encode(errors="surrogateescape")


def _lines(content: bytes) -> list[str]:
    return re.findall(r".*\n|.+", content.decode(errors="backslashreplace"))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n"
        for kind, old_start, old_end, new_start, new_end in group:
            if kind == "equal":
                yield from (_marked(" ", line) for line in old[old_start:old_end])
            else:
                yield from (_marked("-", line) for line in old[old_start:old_end])
                yield from (_marked("+", line) for line in new[new_start:new_end])


def _span(start: int, end: int) -> str:
    if end - start == 1:
        return str(end)
    return f"{start + 1 if end > start else start},{end - start}"


def _marked(sign: str, line: str) -> str:
    text = sign + _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], line)
    return text if line.endswith("\n") else text + "\n\\ No newline at end of file\n"


class _Matcher(SequenceMatcher[str]):
    """difflib alone takes minutes over a table in which every second row has changed.

    This pins the lines that occur once on each side, and leaves it only the gaps between them.
    """

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        old, new = self._old, self._new
        blocks: list[Match] = []
        old_start = new_start = 0
        for old_end, new_end in [*_pinned(old, new), (len(old), len(new))]:
            found = [*_common(old[old_start:old_end], new[new_start:new_end])]
            if old_end < len(old):
                found.append(Match(old_end - old_start, new_end - new_start, 1))
            for a, b, size in found:
                a, b = a + old_start, b + new_start
                if blocks and (a, b) == (
                    blocks[-1].a + blocks[-1].size,
                    blocks[-1].b + blocks[-1].size,
                ):
                    blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
                elif size:
                    blocks.append(Match(a, b, size))
            old_start, new_start = old_end + 1, new_end + 1
        return [*blocks, Match(len(old), len(new), 0)]


def _pinned(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest run, in order on both sides, of the lines that occur once on each."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: index for index, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    ends: list[int] = []  # ends[n] is the lowest place in `new` where a run of n + 1 lines ends.
    candidates = []
    for index, line in enumerate(old):
        if line in places:
            length = bisect_left(ends, places[line])
            ends[length : length + 1] = [places[line]]
            candidates.append((length, index, places[line]))
    run: list[tuple[int, int]] = []
    for length, index, place in reversed(candidates):
        if length == len(ends) - 1 - len(run):
            run.append((index, place))
    return run[::-1]


def _common(old: list[str], new: list[str]) -> Iterator[Match]:
    shorter = min(len(old), len(new))
    head = next((n for n in range(shorter) if old[n] != new[n]), shorter)
    tail = next((n for n in range(shorter - head) if old[-1 - n] != new[-1 - n]), shorter - head)
    yield Match(0, 0, head)
    old_rest, new_rest = old[head : len(old) - tail], new[head : len(new) - tail]
    if 1 < len(old_rest) * len(new_rest) <= MAX_COMPARED_PAIRS:
        for a, b, size in SequenceMatcher(None, old_rest, new_rest).get_matching_blocks():
            yield Match(head + a, head + b, size)
    yield Match(len(old) - tail, len(new) - tail, tail)
