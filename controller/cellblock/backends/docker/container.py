"""The `docker` backend: our gateway, in a container that the controller starts."""

import asyncio
import hashlib
import secrets
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cellblock.backends import door, policy, spec
from cellblock.backends.backend import in_background
from cellblock.backends.coordinator import Record, SharedBackend
from cellblock.backends.docker import render, tunnel, volumes
from cellblock.backends.docker.engine import engine, remove_labelled
from cellblock.backends.docker.image import ensure_image, image_tag
from cellblock.errors import GatewayError, NotFound
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import Capability
from cellblock.log import phase
from cellblock.storage import locked, private_folder
from cellblock.workspace import Protected

POLICY_SETTINGS = {
    *("read_only", "hide", "review", "direct"),
    *("preload", "allow_hosts", "gateway_route", "gateway_idle_timeout"),
    *("memory", "tmp_size", "cpus", "pids", "runtime"),
}
THROUGH_EXEC = "exec:"
TETHER = {"CELLBLOCK_TETHER": "/egress/tether.sock"}


class DockerBackend(SharedBackend):
    _scanned: list[Protected] | None = None
    _first_output: Any = None
    _tunnel: tunnel.Tunnel | None = None

    def policy(self) -> object:
        chosen = self.settings.model_dump(include=POLICY_SETTINGS)
        return image_tag(self.settings), chosen, spec.data_folders(self.settings), self._direct()

    @cached_property
    def volume_folder(self) -> Path | None:
        if not spec.WORKSPACE_IS_COPIED:
            return None
        lists = self.settings.model_dump(include={"hide", "read_only", "review", "direct"})
        identity = ascii((self.settings.home, self.workspace.root, lists))
        name = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return private_folder(private_folder(self.settings.home / "volumes") / name)

    async def logs(self) -> str:
        def read(container: str) -> str:
            with engine() as api:
                return str(api.logs(container, tail=500).decode(errors="replace"))

        if not (record := self.record()) or not await self.health():
            raise NotFound("No gateway is running for this workspace.")
        return await in_background(partial(read, record.handle))

    async def can_stop_code(self) -> bool:
        """Nothing runs in a paused container, and whoever paused it wants it kept."""

        def is_paused(container: str) -> bool:
            with engine() as api:
                return bool(api.containers(filters={"id": container, "status": "paused"}))

        record = self.record()
        return record is None or not await in_background(partial(is_paused, record.handle))

    async def close(self) -> None:
        await super().close()
        self._close_tunnel()

    async def _address(self, record: Record) -> str:
        if record.url != THROUGH_EXEC:
            return record.url
        if not self._tunnel or self._tunnel.container != record.handle:
            self._close_tunnel()
            self._tunnel = tunnel.Tunnel(record.handle)
        return self._tunnel.url

    async def _launch(self, record: Record) -> None:
        with phase("image"):
            async with locked(self.settings.home / "image.lock"):
                for name in ["gateway", "proxy"] if self.settings.allow_hosts else ["gateway"]:
                    await in_background(partial(ensure_image, self.settings, name))
        with phase("container"):
            await in_background(partial(self._run, record))

    def _direct(self) -> list[str]:
        direct = getattr(getattr(self.workspace, "rules", None), "direct", ())
        return ["/".join(parts) or "." for parts in direct if spec.WORKSPACE_IS_COPIED]

    def _run(self, record: Record) -> None:
        settings = self.settings
        gateway = spec.gateway(settings, self._direct(), spec.data_folders(settings))
        entrance = door.shared_folder(self.folder / "door")
        door.admit(entrance, record.token)
        mounts = [render.bind(door.shared_folder(self.folder / "outbox"), "/outbox")]
        for mount in gateway.mounts:
            if isinstance(mount, spec.HostFolder):
                mounts.append(render.bind_folder(mount))
            elif mount.outlasts_container:
                records = self.volume_folder if mount.name == "workspace" else self.folder
                assert records
                mounts.append(volumes.mount(mount, records, settings))
            elif mount.name == "socket":
                mounts.append(render.bind(entrance, mount.target))
        if not spec.WORKSPACE_IS_COPIED:
            self._scanned = self.workspace.protections.scan()
            blanks = self.folder / "blanks"
            mounts += policy.workspace_mounts(self.workspace.root, self._scanned, blanks)
        environment = gateway.environment | {
            "CELLBLOCK_IDLE_EXIT": str(settings.gateway_idle_timeout)
        }
        with engine() as api:
            info = api.info()
            config = render.host_config(gateway, info["NCPU"]) | {"Mounts": mounts}
            record.url = f"unix://{entrance / door.SOCKET}"
            if tunnel.is_needed(settings, info):
                tunnel.docker_command()  # Without it, there is no use in starting anything.
                record.url, environment["CELLBLOCK_SOCKET"] = THROUGH_EXEC, tunnel.SOCKET_INSIDE
            if settings.allow_hosts:
                environment |= TETHER
                # Shared in this way, a volume is removed with whichever container ends last.
                config["VolumesFrom"] = [f"{self._run_proxy(api)}:ro"]
            record.handle = self._create(api, "gateway", environment, config)
            # A container that removes itself takes its log along, so this listens from the start.
            self._first_output = api.attach(record.handle, stream=True)
            api.start(record.handle)

    def _run_proxy(self, api: Any) -> str:
        proxy = spec.proxy(self.settings)
        refusals = door.shared_folder(self.folder / "refusals")
        mounts = [
            # In a VM, only a volume can hold a socket.
            *({"Type": "volume", "Target": mount.target} for mount in proxy.mounts),
            render.bind(refusals, "/run/cellblock/refusals"),  # Where code cannot go.
        ]
        config = render.host_config(proxy, 0) | {"Mounts": mounts}
        container = self._create(api, "proxy", proxy.environment | TETHER, config)
        api.start(container)
        return container

    def _create(self, api: Any, role: str, environment: object, config: dict[str, Any]) -> str:
        container = api.create_container(
            image_tag(self.settings, role),
            name=f"cellblock-{role}-{self.key}-{secrets.token_hex(2)}",
            labels={f"cellblock.{role}": self.key, "cellblock.workspace": str(self.workspace.root)},
            environment=environment,
            host_config=config | {"AutoRemove": True},
            use_config_proxy=False,  # It would copy the user's proxy credentials in.
        )
        return str(container["Id"])

    async def _started(self, record: Record) -> Gateway:
        try:
            gateway = await super()._started(record)
        finally:
            self._stop_listening()
        if not gateway.can(Capability.CONTAINED):
            raise GatewayError("The `image` setting must name an image built on cellblock's own.")
        return gateway

    async def _is_fit(self, gateway: Gateway) -> bool:
        scanned, self._scanned = self._scanned, None
        if spec.WORKSPACE_IS_COPIED:
            return True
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
                was_running = remove_labelled(api, f"cellblock.gateway={self.key}")
                if self.settings.allow_hosts:
                    remove_labelled(api, f"cellblock.proxy={self.key}")
                own = self.folder, self.volume_folder
                volumes.remove_unused(api, self.settings.home, wanted=own)
                return was_running

        self._stop_listening()
        return await in_background(remove)

    def _close_tunnel(self) -> None:
        if self._tunnel:
            self._tunnel.close()
        self._tunnel = None

    def _stop_listening(self) -> None:
        if self._first_output:
            self._first_output._response.close()
        self._first_output = None
