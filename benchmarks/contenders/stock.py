"""A stock Kernel Gateway in Docker, with a client that does no more than the protocol asks."""

import asyncio
import base64
import secrets
import uuid
from contextlib import AsyncExitStack, suppress
from typing import Any

import docker
import httpx
import orjson
from docker.models.containers import Container
from websockets.asyncio.client import ClientConnection, connect

from contenders.image import peer_image
from contenders.interface import Contender, Output, Session

NO_RATE_LIMIT = "--ZMQChannelsWebsocketConnection.limit_rate=False"

Message = dict[str, Any]


async def gateway_ready(port: int) -> None:
    """Docker accepts connections on a published port before anything listens behind it."""
    while True:
        with suppress(ConnectionError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            try:
                writer.write(b"GET /api HTTP/1.0\r\n\r\n")
                if await reader.read(1):
                    return
            finally:
                writer.close()
        await asyncio.sleep(0.02)


class StockSession(Session):
    def __init__(self, http: httpx.AsyncClient, path: str, channels: ClientConnection) -> None:
        self._http, self._path, self._channels = http, path, channels

    async def run(self, code: str) -> list[Message]:
        request = uuid.uuid4().hex
        header = {"msg_id": request, "msg_type": "execute_request", "version": "5.3"}
        message = {
            "channel": "shell",
            "header": header | {"session": self._path, "username": "benchmark"},
            "parent_header": {},
            "metadata": {},
            "content": {"code": code, "silent": False, "allow_stdin": False},
        }
        await self._channels.send(orjson.dumps(message), text=True)
        messages, replied, idle = [], False, False
        while not (replied and idle):
            message = orjson.loads(await self._channels.recv(decode=False))
            if message["parent_header"].get("msg_id") == request:
                messages.append(message)
                replied |= message["msg_type"] == "execute_reply"
                idle |= message["content"].get("execution_state") == "idle"
        return messages

    async def read(self, reply: list[Message]) -> Output:
        texts, pngs = [], []
        for message in reply:
            match message["content"]:
                case {"status": "error", "ename": name, "evalue": value}:
                    raise RuntimeError(f"The cell raised {name}: {value}")
                case {"name": "stdout", "text": text}:
                    texts.append(text)
                case {"data": {"image/png": png}}:
                    pngs.append(base64.b64decode(png))
        return Output("".join(texts), pngs)

    async def close(self) -> None:
        await self._channels.close()
        (await self._http.delete(self._path)).raise_for_status()


class Stock(Contender):
    def __init__(self, flags: str = "") -> None:
        super().__init__()
        self._flags = flags
        self._image = peer_image()
        self._docker = docker.from_env()
        self._token = secrets.token_hex()
        self._headers = {"Authorization": f"token {self._token}"}
        self._http = httpx.AsyncClient(headers=self._headers, timeout=None, trust_env=False)
        self._running = AsyncExitStack()

    async def start(self) -> None:
        self._container = self._docker.containers.create(
            self._image,
            environment={"TOKEN": self._token, "GATEWAY_FLAGS": self._flags},
            ports={"8888/tcp": ("127.0.0.1", None)},
        )
        self._running.callback(self._container.remove, force=True)
        self._container.start()
        self._container.reload()
        self._port = int(self._container.ports["8888/tcp"][0]["HostPort"])
        self._http.base_url = f"http://127.0.0.1:{self._port}"
        await gateway_ready(self._port)

    async def stop(self) -> None:
        await self._running.aclose()

    async def open(self) -> Session:
        kernel = (await self._http.post("/api/kernels", json={})).raise_for_status().json()
        path = f"/api/kernels/{kernel['id']}"
        channels = await connect(
            f"ws://127.0.0.1:{self._port}{path}/channels",
            additional_headers=self._headers,
            compression=None,
            max_size=None,
            open_timeout=None,
            proxy=None,
        )
        return StockSession(self._http, path, channels)

    def containers(self) -> list[Container]:
        return [self._container]
