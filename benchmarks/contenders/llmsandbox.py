"""llm-sandbox's interactive session, which is a container of its own."""

import asyncio
import base64
import uuid

import docker
from docker.errors import APIError
from docker.models.containers import Container
from llm_sandbox import ConsoleOutput, InteractiveSandboxSession

from contenders.image import peer_image
from contenders.interface import Contender, Lost, Output, Session

PNG_MARK = "png:"


class LlmSandboxSession(Session):
    def __init__(self, session: InteractiveSandboxSession) -> None:
        self._session = session

    async def run(self, code: str) -> ConsoleOutput:
        try:
            return await asyncio.to_thread(self._session.run, code)
        except APIError as error:
            if "Error processing tar file" not in error.explanation:
                raise
            # Under load its runner deletes a cell's file before Docker has finished copying it in.
            raise Lost(error.explanation) from error

    async def read(self, reply: ConsoleOutput) -> Output:
        if reply.exit_code:
            raise RuntimeError(f"The cell failed: {reply.stdout}{reply.stderr}")
        text, _, png = reply.stdout.partition(PNG_MARK)
        return Output(text, [base64.b64decode(png)] if png else [])

    async def close(self) -> None:
        # Its own `close` can wait ten seconds on the container's first process.
        await asyncio.to_thread(self._session.container.remove, force=True)


class LlmSandbox(Contender):
    # An interactive session returns only text. This draws what the inline backend would.
    show_plot = (
        "import base64, io; png = io.BytesIO(); plt.savefig(png, bbox_inches='tight'); "
        f"plt.close(); print('{PNG_MARK}' + base64.b64encode(png.getvalue()).decode())"
    )

    def __init__(self) -> None:
        super().__init__()
        self._image = peer_image()
        self._docker = docker.from_env()
        self._run = uuid.uuid4().hex

    async def start(self) -> None:
        """There is no server."""

    async def stop(self) -> None:
        for container in self.containers():
            container.remove(force=True)

    async def open(self, **options: object) -> Session:
        labelled = {"labels": {"cellblock.benchmark": self._run}}
        session = InteractiveSandboxSession(image=self._image, runtime_configs=labelled, **options)
        await asyncio.to_thread(session.open)
        return LlmSandboxSession(session)

    async def open_untimed(self) -> Session:
        # Most of its start goes into making a venv, which adds minutes over a whole run.
        return await self.open(workdir="/prepared", skip_environment_setup=True)

    def containers(self) -> list[Container]:
        label = f"cellblock.benchmark={self._run}"
        return self._docker.containers.list(all=True, filters={"label": label})
