"""The routes under /api/cellblock/, for what the Jupyter API has no words for."""

from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from jupyter_server.base.handlers import APIHandler
from tornado import web

from cellblock_gateway import egress, volume
from cellblock_gateway.protocol import OutboxRequest, Refusals
from cellblock_gateway.server import outbox
from cellblock_gateway.server.forks import ForkRefused
from cellblock_gateway.server.kernels import Kernels


class Handler(APIHandler):
    """The base of our routes, which are behind the same token as Jupyter's."""

    @property
    def kernels(self) -> Kernels:
        """Jupyter's `kernel_manager`, with its type narrowed to ours."""
        assert isinstance(self.kernel_manager, Kernels)
        return self.kernel_manager


class ActionHandler(Handler):
    """Answers with the model of the kernel that results, or with 409 and why it was refused."""

    @web.authenticated
    async def post(self, kernel_id: str, action: str) -> None:
        """Carry out `action`. The body's `name`, if it has one, is a checkpoint's."""
        kernel = self.kernels.find(kernel_id)
        name: Any = (self.get_json_body() or {}).get("name")  # None is the rescue copy.
        try:
            match action:
                case "kill":
                    await kernel.process.kill()
                case "restart":
                    await kernel.restart()
                case "checkpoint":
                    await kernel.checkpoint(name)
                case "delete_checkpoint":
                    kernel.checkpoints.drop(name)
                case "restore":
                    await kernel.restore(name)
                case "abandon":
                    kernel.give_up_lease()
                case "fork":
                    kernel = await self.kernels.fork_kernel(kernel)
                case _:
                    raise web.HTTPError(404)
        except ForkRefused as refusal:
            self.set_status(409)
            await self.finish({"message": str(refusal)})
        else:
            await self.finish(self.kernels.kernel_model(kernel.kernel_id))


class OutboxHandler(Handler):
    """The files in a session's $ARTIFACTS."""

    @web.authenticated
    async def post(self, scratch_id: str) -> None:
        """Answer an `OutboxRequest`, no faster than the client reads."""
        request = OutboxRequest(**self.get_json_body() or {})
        folder = outbox.path_of(scratch_id, request.outbox)
        async with aclosing(outbox.read(self.kernels.commands.link, folder, request)) as blocks:
            async for block in blocks:
                self.write(block)
                await self.flush()


class RefusalsHandler(Handler):
    """The connections that the proxy has refused."""

    @web.authenticated
    async def post(self) -> None:
        """Answer with `Refusals`. Each is given out only once."""
        await self.finish(asdict(Refusals(await egress.take_refused_hosts())))


class VolumeHandler(Handler):
    """The connection becomes the keeper's, so that no file passes through this process."""

    @web.authenticated
    def get(self) -> None:
        """Answer 101, and hand the socket over."""
        stream = self.detach()
        try:
            stream.socket.send(b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
            volume.hand_over(stream.socket)
        finally:
            stream.close()


ROUTES: list[Any] = [
    (r"/api/cellblock/volume", VolumeHandler),
    (r"/api/cellblock/refusals", RefusalsHandler),
    (r"/api/cellblock/outbox/(\w+)", OutboxHandler),
    (r"/api/cellblock/kernels/([\w-]+)/(\w+)", ActionHandler),
]
