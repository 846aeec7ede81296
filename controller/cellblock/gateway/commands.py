"""The routes by which a gateway runs commands and jobs."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from dataclasses import asdict

from pydantic_core import from_json, to_json
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from cellblock.cancellation import to_the_end
from cellblock.errors import GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.api import REQUEST_SECONDS, Api
from cellblock.gateway.gateway import parse
from cellblock.gateway.protocol import Ending, ExecRequest, JobModel, JobRequest

STOP_SECONDS = 5
KILL_AGAIN_SECONDS = 0.02
EXEC = "/api/cellblock/exec"


class Exec:
    """One command. Iterating over `run` gives its output, and then `ending` is set."""

    ending: Ending

    def __init__(self, api: Api, request: ExecRequest) -> None:
        self._api, self._request = api, request
        self._is_over = False
        self._input_failure: Exception | None = None

    async def run(self, stdin: AsyncIterable[bytes]) -> AsyncGenerator[tuple[bytes, bytes], None]:
        """Each block with its stream, `STDOUT` or `STDERR`. If the generator is closed early, the
        command is killed before that returns. Raises `GatewayError`, or what `stdin` raised."""
        socket = await self._api.open_socket(EXEC, REQUEST_SECONDS)
        sending = asyncio.create_task(self._send(socket, stdin))
        try:
            while message := await self._receive(socket):
                yield message
            if self._input_failure:
                raise self._input_failure
        except (asyncio.CancelledError, GeneratorExit):
            await to_the_end(self._stop(socket))
            raise
        finally:
            self._is_over = True
            sending.cancel()
            socket.transport.abort()

    async def kill(self) -> None:
        """The output then ends by itself. A kill that overtakes its command is sent again."""
        path, deadline = f"{EXEC}/{self._request.id}", time.monotonic() + STOP_SECONDS
        while not self._is_over and time.monotonic() < deadline:
            with suppress(GatewayError):  # It has not begun, or has ended already.
                await self._api.request("DELETE", path, seconds=STOP_SECONDS)
                return
            await asyncio.sleep(KILL_AGAIN_SECONDS)

    async def _send(self, socket: ClientConnection, stdin: AsyncIterable[bytes]) -> None:
        try:
            await socket.send(to_json(self._request))
            async for block in stdin:
                if block:
                    await socket.send(block)
            await socket.send(b"")
        except ConnectionClosed:
            pass  # The reader reports it.
        except Exception as error:
            self._input_failure = error
            await self.kill()  # It must not take what it has read for the whole.

    async def _receive(self, socket: ClientConnection) -> tuple[bytes, bytes] | None:
        try:
            async with asyncio.timeout(self._request.seconds + STOP_SECONDS):
                message = await socket.recv(decode=False)
        except (ConnectionClosed, TimeoutError):
            raise GatewayError(
                "The gateway was lost while the command ran. It may have run in part or in full."
            ) from None
        if message[:1] != protocol.ENDING:
            return message[:1], message[1:]
        try:
            self.ending = parse(Ending, from_json(message[1:]))
        except ValueError:
            raise self._api.misfit() from None
        return None

    async def _stop(self, socket: ClientConnection) -> None:
        killing = asyncio.create_task(self.kill())
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                while await self._receive(socket):
                    pass
        self._is_over = True
        await killing


class GatewayJob:
    """One job on a gateway. Its methods raise `JobGone` for one that the gateway never had."""

    def __init__(self, api: Api, job_id: str) -> None:
        self._api, self._path = api, f"/api/cellblock/jobs/{job_id}"

    async def start(self, request: JobRequest, seconds: float) -> None:
        """Raises `Busy` if `max_jobs` are running."""
        await self._api.request("POST", "/api/cellblock/jobs", asdict(request), seconds)

    async def look(self, wait: float = 0, for_size_past: int | None = None) -> JobModel:
        """How it stands, once it has ended, has that much output, or `wait` seconds are over."""
        query = f"?wait={wait}" + ("" if for_size_past is None else f"&past={for_size_past}")
        answer = await self._api.request("GET", self._path + query, None, wait + REQUEST_SECONDS)
        return parse(JobModel, answer)

    async def log(self, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """That part of its log, and never more."""
        async with self._api.streaming("GET", f"{self._path}/log?start={start}&end={end}") as body:
            async for block in body:
                yield block[: end - start]
                start += len(block)
                if start >= end:
                    return
        if start < end:
            raise GatewayError("The gateway's answer was cut short.")

    async def write(self, data: bytes, close: bool) -> None:
        """Raises `Conflict`, with the reason, if the job does not take it."""
        await self._api.request("POST", f"{self._path}/input{'?close=1' * close}", data)

    async def kill(self) -> None:
        """End it with all that it started, and wait for that. One that has ended is left alone."""
        await self._api.request("POST", f"{self._path}/kill", {})

    async def forget(self) -> None:
        """Free what the gateway keeps of a job that has ended."""
        await self._api.request("DELETE", self._path)
