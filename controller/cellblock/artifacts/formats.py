"""What a file holds, by its first bytes. Its name and type come from sandboxed code."""

from cellblock.models.artifacts import ImageMime
from cellblock.sanitiser import Sanitiser

SAMPLE_BYTES = 8192


def image_mime(start: bytes) -> ImageMime | None:
    """The type of an image, if it is of a kind that every model takes."""
    if start.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    return "image/jpeg" if start.startswith(b"\xff\xd8\xff") else None


def is_binary(start: bytes) -> bool:
    """Whether most of it is binary data. A log with a little of that in it is still text."""
    sanitiser = Sanitiser()
    text = sanitiser.feed(start.decode(errors="replace")) + sanitiser.flush()
    return sanitiser.saw_binary and len(text) < len(start) / 2
