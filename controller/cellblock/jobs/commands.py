"""Commands, which are processes of the sandbox's own and belong to no session."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import PurePosixPath

from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.errors import InvalidRequest, Refused, TooLarge
from cellblock.gateway import protocol
from cellblock.gateway.commands import Exec
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import Capability, Cause, Command
from cellblock.jobs.endings import status_of
from cellblock.models.jobs import (
    MAX_COMMAND_BYTES,
    MAX_STREAM_BYTES,
    CommandRequest,
    ExecRequest,
    ExecResult,
)
from cellblock.models.notices import Notice
from cellblock.runs import outcome
from cellblock.runs.network import refusal_notices
from cellblock.workspace import MOUNT_POINT

BLOCK = 1 << 18


class Commands:
    """Checks and audits a command, for `exec` and for a job alike, and runs an `exec`."""

    def __init__(self, backend: Backend, audit: AuditLog) -> None:
        self._backend, self._settings = backend, backend.settings
        self._sync, self._audit = backend.sync, audit

    async def gateway(self) -> Gateway:
        """Raises `InvalidRequest` for one that cannot run commands and jobs."""
        gateway = await self._backend.acquire()
        if not gateway.can(Capability.JOBS):
            raise InvalidRequest(
                "This gateway is a stock one, which has no exec and no jobs. "
                "Use the docker backend, or the bash tool."
            )
        return gateway

    def command(self, request: CommandRequest) -> Command:
        """What to ask of the gateway. It checks the request, and starts nothing."""
        if self._settings.tool_mode == "ipy-only":
            raise Refused("Commands are not offered here: tool_mode is ipy-only.")
        argv = request.command
        if isinstance(argv, str):
            argv = ["bash", "-c", argv]
        words = [*argv, *(f"{name}={value}" for name, value in (request.env or {}).items())]
        if sum(len(word.encode()) for word in words) > MAX_COMMAND_BYTES:
            raise TooLarge(
                f"Nothing ran: the command's arguments and env pass {MAX_COMMAND_BYTES >> 20} MiB. "
                "Give it the data in a file, or on standard input."
            )
        if request.cwd and self._backend.workspace.is_elsewhere(request.cwd):
            cwd = os.path.normpath(request.cwd)
        else:
            cwd = str(PurePosixPath(MOUNT_POINT, self._backend.workspace.folder(request.cwd)))
        return Command(argv, cwd, self._backend.environment() | (request.env or {}))

    def audit(self, event: str, request: CommandRequest, command: Command, **details: str) -> None:
        """Record a command before it runs, with its variables' names but not their values."""
        env_names = list(request.env or {})
        self._audit.require(
            event, argv=command.argv, cwd=command.cwd, env_names=env_names, **details
        )

    async def exec(self, request: ExecRequest) -> ExecResult:
        """Cancelling this kills the command, and waits until it has gone."""
        command, seconds = self.command(request), self._settings.timeout_for(request.timeout)
        await self.gateway()
        self.audit("exec", request, command)
        streams = {protocol.STDOUT: bytearray(), protocol.STDERR: bytearray()}
        kills: list[asyncio.Task[None]] = []

        def kill() -> None:
            kills.append(asyncio.create_task(running.kill()))

        is_cut = False
        async with self._sync.running(None, summary_of(request), kill) as activity:
            asked = protocol.ExecRequest(secrets.token_hex(8), command, seconds)
            running = Exec((await self.gateway()).api, asked)
            async with aclosing(running.run(_blocks(request.stdin))) as output:
                async for stream, block in output:
                    kept = streams.get(stream, bytearray())
                    room = MAX_STREAM_BYTES - len(kept)
                    kept += block[:room]
                    if len(block) > room and not is_cut:
                        is_cut = True
                        kill()
            activity.mark = running.ending.volume_mark
            await asyncio.gather(*kills)

        ending, notices = running.ending, outcome.clamp_notices(request.timeout, seconds)
        if is_cut:
            ending.cause = Cause.OVERFLOW
            text = (
                f"The command was stopped, and its output is cut: a stream passed "
                f"{MAX_STREAM_BYTES} bytes. Send it to a file."
            )
            notices.append(Notice("overflow", text, limit=MAX_STREAM_BYTES))
        elif ending.cause is Cause.TIMEOUT:
            notices += outcome.timeout_notices(seconds)
        notices += [*activity.notices, *await refusal_notices(self._backend, self._audit, None)]
        status = status_of(ending)
        self._audit.note("result", status=status, exit_code=ending.exit_code)
        return ExecResult(
            ok=status == "ok",
            status=status,
            exit_code=ending.exit_code,
            stdout=bytes(streams[protocol.STDOUT]),
            stderr=bytes(streams[protocol.STDERR]),
            changes=activity.changes,
            notices=notices,
        )


def summary_of(request: CommandRequest) -> str:
    return request.command if isinstance(request.command, str) else " ".join(request.command)


async def _blocks(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), BLOCK):
        yield data[start : start + BLOCK]
