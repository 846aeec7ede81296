"""The `docker` backend: our gateway, in a container that the controller starts."""

import asyncio
import secrets
from functools import partial
from typing import Any

from cellblock.errors import GatewayError, NotFound
from cellblock.gateway import door, policy
from cellblock.gateway.backend import in_background
from cellblock.gateway.coordinator import Record, SharedBackend
from cellblock.gateway.engine import engine, remove_labelled
from cellblock.gateway.image import ensure_image, image_tag
from cellblock.kernel.kernel import Gateway
from cellblock.storage import locked
from cellblock.workspace import Protected

POLICY_SETTINGS = {
    *("read_only", "hide", "preload", "allow_hosts", "gateway_route", "gateway_idle_timeout"),
    *("memory", "tmp_size", "cpus", "pids", "runtime"),
}


class DockerBackend(SharedBackend):
    _scanned: list[Protected] | None = None
    _first_output: Any = None

    def policy(self) -> object:
        chosen = self.settings.model_dump(include=POLICY_SETTINGS)
        return image_tag(self.settings), chosen, policy.data_mounts(self.settings)

    async def logs(self) -> str:
        def read(container: str) -> str:
            with engine() as api:
                return str(api.logs(container, tail=500).decode(errors="replace"))

        if not (record := self.record()) or not await self.health():
            raise NotFound("No gateway is running for this workspace.")
        return await in_background(partial(read, record.handle))

    async def _launch(self, record: Record) -> None:
        with self.trace.phase("image"):
            async with locked(self.settings.home / "image.lock"):
                image = await in_background(partial(ensure_image, self.settings))
        with self.trace.phase("container"):
            await in_background(partial(self._run, image, record))

    def _run(self, image: str, record: Record) -> None:
        settings = self.settings
        self._scanned = self.workspace.protections.scan()
        entrance = door.shared_folder(self.folder / "door")
        door.admit(entrance, record.token)
        mounts = [
            *policy.workspace_mounts(self.workspace.root, self._scanned, self.folder / "blanks"),
            *policy.data_mounts(settings),
            policy.bind(entrance, "/run/cellblock/door"),
            policy.bind(door.shared_folder(self.folder / "outbox"), "/outbox"),
            {"Type": "volume", "Target": "/packages"},
        ]
        with engine() as api:
            host_config = policy.host_config(settings, api.info()["NCPU"])
            record.url = f"unix://{entrance / door.SOCKET}"
            record.handle = api.create_container(
                image,
                name=f"cellblock-gateway-{self.key}-{secrets.token_hex(2)}",
                labels={
                    "cellblock.gateway": self.key,
                    "cellblock.workspace": str(self.workspace.root),
                },
                environment={
                    "CELLBLOCK_PRELOAD": ",".join(settings.preload),
                    "CELLBLOCK_IDLE_EXIT": str(settings.gateway_idle_timeout),
                },
                host_config=host_config | {"Mounts": mounts, "AutoRemove": True},
                use_config_proxy=False,  # It would copy the user's proxy credentials in.
            )["Id"]
            # A container that removes itself takes its log along, so this listens from the start.
            self._first_output = api.attach(record.handle, stream=True)
            api.start(record.handle)

    async def _started(self, record: Record) -> Gateway:
        try:
            gateway = await super()._started(record)
        finally:
            self._stop_listening()
        if not gateway.is_ours:
            raise GatewayError("The `image` setting must name an image built on cellblock's own.")
        return gateway

    async def _is_fit(self, gateway: Gateway) -> bool:
        scanned, self._scanned = self._scanned, None
        return not await asyncio.to_thread(self.guard.breaches, gateway.about, scanned)

    async def _last_words(self, record: Record) -> str | None:
        def look() -> str | None:
            with engine() as api:
                if api.containers(filters={"id": record.handle}):
                    return None
            return b"".join(self._first_output).decode(errors="replace")[-2000:]

        return await in_background(look)

    async def _remove(self, record: Record | None) -> bool:
        def remove() -> bool:
            with engine() as api:
                return remove_labelled(api, f"cellblock.gateway={self.key}")

        self._stop_listening()
        return await in_background(remove)

    def _stop_listening(self) -> None:
        if self._first_output:
            self._first_output._response.close()
        self._first_output = None
