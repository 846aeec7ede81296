"""Makes a stream of text safe for a terminal or a model, however it is cut into chunks."""

import re

# A carriage return overwrites a line up to this long. After a longer one it starts a new line,
# so that no more than this is ever held back.
MAX_OVERWRITTEN = 16 * 1024

_C0 = bytes(set(range(32)) - set(b"\t\n\r")) + b"\x7f"
_C1 = re.compile(rb"\xc2[\x80-\x9f]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CSI = rb"\[[0-?]{0,64}+[ -/]{0,8}+"
_STRING = rb"[\]PX^_][^\x00\x07\x1b\n]{0,4096}+"
_SHORT = rb"[ -/]{0,4}+"
# The one group catches a sequence that the chunk ends in the middle of.
_ESCAPE = re.compile(
    rb"\x1b(?:((?:%s|%s\x1b?|%s)\Z)|%s[@-~]|%s(?:\x07|\x1b\\)|%s[0-~])"
    % ((_CSI, _STRING, _SHORT) * 2)
)
_RETURNS = re.compile(rb"\r\r+")
_OVERWRITTEN = re.compile(rb"(?<![^\r\n])([^\r\n]*+)\r(?!\Z)")

# Binary data arrives as bytes that were not UTF-8, among control characters that no terminal
# program prints. Text in another encoding has only the first, and `find -print0` only the second.
# A stretch of it ends where this many ordinary characters follow each other.
_TEXT_CHARS = 24
_MIN_OF_EACH = 4
_ODD_CONTROLS = r"\x00-\x06\x0e-\x1a\x1c-\x1f"
_ORDINARY = rf"[^\ufffd{_ODD_CONTROLS}]"
_SUSPECT = re.compile(
    rf"[\ufffd{_ODD_CONTROLS}].*?(?={_ORDINARY}{{{_TEXT_CHARS}}}|{_ORDINARY}*\Z)", re.DOTALL
)
_HAS_CONTROLS = re.compile(rf"(?:[^{_ODD_CONTROLS}]*+[{_ODD_CONTROLS}]){{{_MIN_OF_EACH}}}")
BINARY_PLACEHOLDER = "[binary data]"


class Sanitiser:
    """Text goes in and UTF-8 comes out, whole lines at a time.

    Each stretch of binary data becomes one placeholder. A few bytes of it may stay, where a chunk
    ends before there is enough to tell.
    """

    def __init__(self) -> None:
        self.saw_binary = False
        self._after_binary: str | None = None  # Held until it is too long to be part of that.
        self._open_escape = b""
        self._open_line = b""
        self._line_was_released = False

    def feed(self, text: str) -> bytes:
        """Take a chunk, and give the lines that it completes."""
        if self._after_binary is not None or "\ufffd" in text:
            text = self._without_binary(text)
        data = self._open_line + self._without_controls(_encode(text))
        if b"\r" in data:
            data = _RETURNS.sub(b"\r", data).replace(b"\r\n", b"\n")
            data = _OVERWRITTEN.sub(self._overwrite, data)
        cut = data.rfind(b"\n") + 1
        end = len(data) - data.endswith(b"\r")
        self._line_was_released = end - cut > MAX_OVERWRITTEN or (
            self._line_was_released and not cut
        )
        if self._line_was_released:
            cut = end
        self._open_line = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        """Release the last line, which has no newline."""
        held, self._after_binary = self._after_binary or "", None
        # No sequence goes on past a NUL.
        data = self.feed(held + "\0") if held or self._open_escape else b""
        data += self._open_line.removesuffix(b"\r")
        self._open_line, self._line_was_released = b"", False
        return data

    def _without_binary(self, text: str) -> str:
        was_in_binary = self._after_binary is not None
        text, self._after_binary = (self._after_binary or "") + text, None
        pieces, done = [], 0
        for suspect in _SUSPECT.finditer(text):
            if was_in_binary and suspect.start() < _TEXT_CHARS:
                done = suspect.end()
            elif suspect[0].count("\ufffd") >= _MIN_OF_EACH and _HAS_CONTROLS.match(suspect[0]):
                pieces += [text[done : suspect.start()], BINARY_PLACEHOLDER]
                done, self.saw_binary = suspect.end(), True
        rest = text[done:]
        if (done or was_in_binary) and len(rest) < _TEXT_CHARS:
            self._after_binary, rest = rest, ""
        return "".join(pieces) + rest

    def _without_controls(self, data: bytes) -> bytes:
        data, self._open_escape = self._open_escape + data, b""
        if b"\x1b" in data:
            pieces = _ESCAPE.split(data)
            if len(pieces) > 1 and pieces[-2] is not None:
                self._open_escape = b"\x1b" + pieces[-2]
            data = b"".join(pieces[::2])
        data = data.translate(None, _C0)
        return _C1.sub(b"", data) if b"\xc2" in data else data

    def _overwrite(self, line: re.Match[bytes]) -> bytes:
        too_long = len(line[1]) > MAX_OVERWRITTEN or (self._line_was_released and not line.start())
        return line[1] + b"\n" if too_long else b""


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()


def sanitise(text: str) -> str:
    """All of a text at once."""
    sanitiser = Sanitiser()
    return (sanitiser.feed(text) + sanitiser.flush()).decode()
