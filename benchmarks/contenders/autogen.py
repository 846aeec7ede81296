"""AutoGen's DockerJupyterCodeExecutor: one server, and an executor for each session."""

import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import docker
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock
from autogen_ext.code_executors.docker_jupyter import (
    DockerJupyterCodeExecutor,
    DockerJupyterCodeResult,
    DockerJupyterServer,
)
from docker.models.containers import Container
from websockets import ConnectionClosedError

from contenders.image import peer_image
from contenders.interface import Contender, Lost, Output, Session
from contenders.stock import gateway_ready


class AutoGenSession(Session):
    def __init__(self, executor: DockerJupyterCodeExecutor) -> None:
        self._executor = executor

    async def run(self, code: str) -> DockerJupyterCodeResult:
        blocks = [CodeBlock(code, "python")]
        try:
            return await self._executor.execute_code_blocks(blocks, CancellationToken())
        except ConnectionClosedError as error:
            # Its client hangs up on a message over 1 MiB.
            raise Lost(str(error)) from error

    async def read(self, reply: DockerJupyterCodeResult) -> Output:
        if reply.exit_code:
            raise RuntimeError(f"The cell failed: {reply.output}")
        # AutoGen puts a newline between stream messages. No measure prints an empty line.
        text = reply.output.replace("\n\n", "\n")
        return Output(text, [path.read_bytes() for path in reply.output_files])

    async def close(self) -> None:
        await self._executor.stop()


class AutoGen(Contender):
    def __init__(self) -> None:
        super().__init__()
        self._image = peer_image()
        self._docker = docker.from_env()
        self._running = ExitStack()

    async def start(self) -> None:
        self._plots = Path(self._running.enter_context(tempfile.TemporaryDirectory()))
        self._name = f"cellblock-benchmark-{uuid.uuid4().hex}"
        self._running.callback(self._remove)
        # It publishes its port on every interface, behind a random token, and has no other way.
        self._server = DockerJupyterServer(
            custom_image_name=self._image,
            container_name=self._name,
            auto_remove=False,
            stop_container=False,
        )
        # Sooner than the executor's own retries, which back off and then give up.
        await gateway_ready(self._server.connection_info.port)

    async def stop(self) -> None:
        self._running.close()

    async def open(self) -> Session:
        executor = DockerJupyterCodeExecutor(self._server, output_dir=self._plots)
        await executor.start()
        return AutoGenSession(executor)

    def containers(self) -> list[Container]:
        return self._docker.containers.list(all=True, filters={"name": self._name})

    def _remove(self) -> None:
        for container in self.containers():
            container.remove(force=True)
