"""The start and the end of a stream of text, in bounded memory."""

from cellblock.artifacts.pages import is_inside_character
from cellblock.sanitiser import sanitise

# For the line that stands for what is left out.
GAP_LINE_BYTES = 50


class Excerpt:
    """A stream of UTF-8, shown whole up to `limit` bytes, and past that by its head and its tail.

    `kept` is always the end of the stream, and is all of it while that fits. The start is copied
    aside when it is about to be pushed out.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self.kept = bytearray()
        self._start = b""

    @property
    def is_cut(self) -> bool:
        """Whether the stream is too long to be shown whole."""
        return self.size > self.limit

    def write(self, data: bytes) -> None:
        """Add whole characters to the end."""
        if self.size <= self.limit < self.size + len(data):
            self._start = bytes(self.kept) + data[: self.limit - self.size]
        self.size += len(data)
        self.kept += data[-self.limit :]
        del self.kept[: -self.limit]

    def rewind(self, size: int) -> None:
        """Forget all but the first `size` bytes."""
        if self.is_cut and size <= self.limit:
            self.kept[:] = self._start[:size]
        else:
            del self.kept[max(0, len(self.kept) - (self.size - size)) :]
        self.size = size

    def parts(self) -> tuple[bytes, bytes]:
        """The head and the tail of a stream that is cut: a third and two thirds of the room.

        Each is whole lines, unless that would cost more than half of it.
        """
        room = self.limit - GAP_LINE_BYTES
        end = room // 3
        end = self._start.rfind(b"\n", end // 2, end) + 1 or end
        while is_inside_character(self._start, end):
            end -= 1
        start = max(0, len(self.kept) - room * 2 // 3)
        start = self.kept.find(b"\n", max(0, start - 1), start + room // 3) + 1 or start
        while is_inside_character(self.kept, start):
            start += 1
        return self._start[:end], bytes(self.kept[start:])

    def text(self, start: int = 0, end: int | None = None) -> str:
        """What is shown of the stream between two offsets, with a line for what is not."""
        if not self.is_cut:
            return self.kept[start:end].decode()
        end = self.size if end is None else end
        head, tail = self.parts()
        tail_start = self.size - len(tail)
        head, tail = head[start:end], tail[max(0, start - tail_start) : max(0, end - tail_start)]
        left_out = end - start - len(head) - len(tail)
        if not left_out:
            return (head + tail).decode()
        if head and not head.endswith(b"\n"):
            head += b"\n"
        return f"{head.decode()}[... {left_out} bytes left out ...]\n{tail.decode()}"


def bounded(text: str, limit: int) -> str:
    """`text`, sanitised, and past `limit` bytes without its middle."""
    excerpt = Excerpt(limit)
    excerpt.write(sanitise(text).encode())
    return excerpt.text()
