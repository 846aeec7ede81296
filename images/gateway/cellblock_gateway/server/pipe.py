"""The gateway's end of a kernel's standard output or error: text, with markers in it."""

import codecs
import fcntl
import os
from contextlib import suppress

from cellblock_gateway.channel import start_mark

PIPE_SIZE = 512 << 10
STDERR_PIPE_SIZE = 64 << 10  # It seldom carries much, and all pipes count against one quota.
# No pipe holds more than this, so one read empties it and never cuts a marker in two.
_scratch = memoryview(bytearray(1 << 20))


class Pipe:
    """Once `at_marker` is true, no more text is taken until the relay clears it."""

    def __init__(self, name: str, marker: bytes) -> None:
        self.name = name
        self.descriptor, self.write_end = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.chmod(self.write_end, 0o622)  # Code, which is another user, opens it as /dev/stdout.
        size = STDERR_PIPE_SIZE if name == "stderr" else PIPE_SIZE
        with suppress(PermissionError):  # Past the user's quota, the usual 64 KiB will do.
            fcntl.fcntl(self.descriptor, fcntl.F_SETPIPE_SZ, size)
        self.at_marker = self.at_end = self.saw_a_start = False
        self._marker, self._start_mark = marker, start_mark(marker)
        self._rest = b""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self) -> str:
        """The text that has come, up to the next marker."""
        if self.at_marker:
            return ""
        data = self._rest
        if self._marker not in data:
            with suppress(BlockingIOError):
                size = os.readv(self.descriptor, [_scratch])
                self.at_end = not size
                data += _scratch[:size]
        self._rest = b""
        # Looking for one byte is many times faster, and text never holds this one.
        if self._marker[0] in data:
            data, marker, self._rest = data.partition(self._marker)
            self.at_marker = bool(marker)
            if self._start_mark in data:
                data, self.saw_a_start = data.replace(self._start_mark, b""), True
        return self._decoder.decode(data, self.at_end)

    def finish(self) -> str:
        """Give up on a character that the cell left incomplete."""
        return self._decoder.decode(b"", True)
