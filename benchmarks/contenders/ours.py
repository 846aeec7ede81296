"""cellblock through its SDK, over HTTP and over MCP, each with a workspace of its own."""

import asyncio
import os
import secrets
import socket
import subprocess
import tempfile
import uuid
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import docker
import mcp
from docker.models.containers import Container
from mcp.types import CallToolResult

import cellblock
from cellblock.models.calls import Result
from contenders.interface import Contender, Output, Session

TIMEOUT = 120


class SdkSession(Session):
    def __init__(self, box: "cellblock.AsyncSandbox", handle: Any) -> None:
        self._box = box
        self.handle = handle

    async def run(self, code: str) -> Result:
        return await self.handle.run(code, timeout=TIMEOUT)

    async def read(self, reply: Result) -> Output:
        reply.raise_for_status()
        text = reply.stdout
        if reply.truncation:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "output")
                await self._box.artifacts.download(reply.truncation.artifact, path)
                text = path.read_bytes().decode()
        return Output(text, [image.data for image in reply.images])

    async def close(self) -> None:
        await self.handle.close()


class Cellblock(Contender):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._scratch = tempfile.TemporaryDirectory(prefix="cellblock-")
        scratch = Path(self._scratch.name).resolve()
        self.workspace = scratch / "workspace"
        self.workspace.mkdir()
        places = {"workspace": self.workspace, "home": scratch / "home"}
        self.settings = places | {"max_sessions": 64} | settings
        self.environment = os.environ | {
            f"CELLBLOCK_{name.upper()}": str(value) for name, value in self.settings.items()
        }
        self.controller_pid = os.getpid()
        self._docker = docker.from_env()
        self._running = AsyncExitStack()

    async def start(self) -> None:
        self.box = await self._running.enter_async_context(cellblock.AsyncSandbox(**self.settings))

    async def stop(self) -> None:
        await self._running.aclose()
        async with cellblock.AsyncSandbox(**self.settings) as box:
            await box.stop_gateway()

    async def open(self) -> SdkSession:
        return SdkSession(self.box, self.box.session(uuid.uuid4().hex))

    def containers(self) -> list[Container]:
        label = f"cellblock.workspace={self.workspace}"
        return self._docker.containers.list(filters={"label": label})


class CellblockHttp(Cellblock):
    async def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        token = secrets.token_hex()
        server = subprocess.Popen(
            ["cellblock", "serve", "--port", str(port)],
            env=self.environment | {"CELLBLOCK_TOKEN": token},
            stdout=subprocess.DEVNULL,
        )
        self._running.callback(server.wait)
        self._running.callback(server.terminate)
        self.controller_pid = server.pid
        while server.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            await asyncio.sleep(0.02)
        else:
            raise RuntimeError(f"`cellblock serve` exited with status {server.returncode}")
        box = cellblock.AsyncSandbox.connect(f"http://127.0.0.1:{port}", token=token)
        self.box = await self._running.enter_async_context(box)


class McpSession(Session):
    def __init__(self, client: mcp.Client) -> None:
        self._client = client
        self._name = uuid.uuid4().hex

    async def run(self, code: str) -> CallToolResult:
        arguments = {"cells": [{"code": code}], "session": self._name, "timeout": TIMEOUT}
        return await self._client.call_tool("python", arguments)

    async def read(self, reply: CallToolResult) -> Output:
        if reply.is_error:
            raise RuntimeError(f"The tool failed: {reply.content}")
        text = reply.content[0].text
        return Output("" if text == "(no output)" else text)

    async def close(self) -> None:
        await self._client.call_tool("session", {"action": "close", "session": self._name})


class CellblockMcp(Cellblock):
    async def start(self) -> None:
        server = mcp.StdioServerParameters(command="cellblock", args=["mcp"], env=self.environment)
        self.client = await self._running.enter_async_context(mcp.Client(server))

    async def open(self) -> McpSession:
        return McpSession(self.client)
