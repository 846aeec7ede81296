"""Files in the sandbox that are outside the workspace, such as /tmp/x.

They are reached by running an ordinary command, and so with exactly the rights that code has.
"""

import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, suppress
from datetime import UTC, datetime

from cellblock.cancellation import to_the_end
from cellblock.errors import CellblockError, InvalidRequest, NotFound, Refused, StorageError
from cellblock.gateway import protocol
from cellblock.gateway.commands import Exec
from cellblock.gateway.protocol import Command
from cellblock.jobs.commands import Commands
from cellblock.models.files import (
    MAX_FILE_BYTES,
    MAX_LISTED,
    FileInfo,
    FileKind,
    FileList,
    check_size,
)
from cellblock.sanitiser import sanitise
from cellblock.sync.sync import Sync

SECONDS = 600
MAX_LISTING_BYTES = 32 << 20
KINDS: dict[str, FileKind] = {"f": "file", "d": "folder", "l": "symlink"}

# Each script has the path as $1, and tells by its exit code what is wrong with it.
ERRORS: dict[int, tuple[type[CellblockError], str]] = {
    71: (NotFound, "does not exist in the sandbox"),
    72: (InvalidRequest, "is not a regular file"),
    73: (InvalidRequest, "is not a folder"),
    74: (Refused, "is beyond the rights of sandboxed code"),
}
FACTS = r"\( -writable -printf w -o -printf r \) -printf ' %y %s %Ts %p\0'"
READ = """[ -e "$1" ] || exit 71; [ -f "$1" ] || exit 72; command exec <"$1" || exit 74; cat"""
LIST = f"""[ -e "$1" ] || exit 71; [ -d "$1" ] || exit 73
find -H "$1" -mindepth 1 -maxdepth 1 {FACTS} || exit 74"""
DRAFT = """path=$(realpath "$1") && draft=$(dirname "$path")/.cellblock-$TOKEN.tmp"""
WRITE = f"""[ -e "$1" ] && [ ! -f "$1" ] && exit 72
mkdir -p "$(dirname "$1")" && {DRAFT} && touch "$draft" || exit 74
if [ -e "$path" ]; then [ -w "$path" ] || exit 74; chmod --reference "$path" "$draft"; fi
cat >"$draft" && mv "$draft" "$path" && find -H "$1" {FACTS}"""
DISCARD = f"""{DRAFT} && rm -f -- "$draft" """


class OutsideFiles:
    """Each operation is a command in the sandbox, and so has only the rights that code has."""

    def __init__(self, commands: Commands, sync: Sync) -> None:
        self._commands, self._sync = commands, sync

    async def read(self, path: str) -> AsyncGenerator[bytes, None]:
        """The file's bytes, in blocks."""
        async with aclosing(self._run(READ, path, _nothing())) as blocks:
            async for block in blocks:
                yield block

    async def write(self, path: str, blocks: AsyncIterable[bytes], size: int) -> FileInfo:
        """The file is replaced only once all of the content has come."""

        async def bounded() -> AsyncIterator[bytes]:
            total = 0
            async for block in blocks:
                total += len(block)
                check_size(path, total, MAX_FILE_BYTES)
                for start in range(0, len(block), 1 << 20):
                    yield block[start : start + (1 << 20)]

        check_size(path, size, MAX_FILE_BYTES)
        token = f"TOKEN={secrets.token_hex(8)}; "
        try:
            return (await self._facts(token + WRITE, path, bounded()))[0]
        except BaseException:  # A script that was killed could not clear up after itself.
            with suppress(CellblockError):
                await to_the_end(self._facts(token + DISCARD, path, _nothing()))
            raise

    async def list(self, path: str) -> FileList:
        """The first entries of a folder, by path."""
        files = sorted(await self._facts(LIST, path, _nothing()), key=lambda file: file.path)
        return FileList(path=path, files=files[:MAX_LISTED], total=len(files))

    async def _facts(
        self, script: str, path: str, stdin: AsyncIterable[bytes]
    ) -> tuple[FileInfo, ...]:
        listing = bytearray()
        async with aclosing(self._run(script, path, stdin)) as blocks:
            async for block in blocks:
                listing += block
                check_size(f"The listing of {path}", len(listing), MAX_LISTING_BYTES)
        return tuple(_info(entry) for entry in listing.decode(errors="replace").split("\0")[:-1])

    async def _run(
        self, script: str, path: str, stdin: AsyncIterable[bytes]
    ) -> AsyncGenerator[bytes, None]:
        # Code can put programs of its own on the usual PATH.
        command = Command(["/bin/sh", "-c", script, "sh", path], "/", {"PATH": "/usr/bin:/bin"})
        asked = protocol.ExecRequest(secrets.token_hex(8), command, SECONDS)
        complaint = b""
        await self._commands.gateway()
        # The path may lead into the workspace, by a symlink in the sandbox.
        async with self._sync.running(None, path, lambda: None):
            running = Exec((await self._commands.gateway()).api, asked)
            async with aclosing(running.run(stdin)) as output:
                async for stream, block in output:
                    if stream == protocol.STDOUT:
                        yield block
                    else:
                        complaint = (complaint + block)[-500:]
        if code := running.ending.exit_code:
            said = sanitise(complaint.decode(errors="replace")).strip() or f"exit code {code}"
            kind, fault = ERRORS.get(code, (StorageError, f"could not be used ({said})"))
            raise kind(f"{path} {fault}.")


async def _nothing() -> AsyncIterator[bytes]:
    yield b""


def _info(entry: str) -> FileInfo:
    access, kind, size, modified, path = entry.split(" ", 4)
    return FileInfo(
        path=path,
        kind=KINDS.get(kind, "other"),
        size=int(size) if kind == "f" else 0,
        modified=datetime.fromtimestamp(min(max(int(modified), 0), 2**37), UTC),
        read_only=access == "r",
        hidden=False,
    )
