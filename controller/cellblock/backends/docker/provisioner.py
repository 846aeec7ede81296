"""The `docker` backend's gateway: cellblock's own, in a container that removes itself."""

import hashlib
import secrets
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from cellblock import log
from cellblock.backends import spec
from cellblock.backends.docker import render, tunnel, volumes
from cellblock.backends.docker.engine import Output, engine, in_background, remove_labelled
from cellblock.backends.docker.image import ensure_image, image_tag
from cellblock.backends.provisioner import GatewayRecord, Provisioner, State
from cellblock.errors import NotFound
from cellblock.storage import locked

POLICY_SETTINGS = volumes.LIST_SETTINGS | {
    *("preload", "allow_hosts", "gateway_route", "gateway_idle_timeout"),
    *("memory", "tmp_size", "cpus", "pids", "runtime"),
}
THROUGH_EXEC = "exec:"  # In place of a URL: each process makes a tunnel of its own.
# The gateway's container holds this socket open, and the proxy ends when it closes.
LIVENESS = {"CELLBLOCK_LIVENESS_SOCKET": f"{spec.EGRESS_FOLDER}/liveness.sock"}


class DockerProvisioner(Provisioner):
    """Builds the image if it is missing, and finds its containers again by their labels."""

    is_contained = True

    _tunnel: tunnel.Tunnel | None = None
    _output_of_start: Output | None = None

    @override
    def policy(self) -> object:
        chosen = self.settings.model_dump(include=POLICY_SETTINGS)
        return image_tag(self.settings), chosen, spec.data_folders(self.settings)

    @cached_property
    @override
    def volume_folder(self) -> Path | None:
        return None if self.is_for_other_settings else volumes.workspace_records(self.settings)

    @override
    async def start(self, record: GatewayRecord) -> None:
        with log.phase("image"):
            async with locked(self.settings.home / "image.lock"):
                for name in ["gateway", "proxy"] if self.settings.allow_hosts else ["gateway"]:
                    await in_background(partial(ensure_image, self.settings, name))
        with log.phase("container"):
            await in_background(partial(self._run_gateway, record))

    @override
    def address(self, record: GatewayRecord) -> str:
        if record.url != THROUGH_EXEC:
            return record.url
        if not self._tunnel or self._tunnel.container != record.handle:
            self.close()
            self._tunnel = tunnel.Tunnel(record.handle)
        return self._tunnel.url

    @override
    async def state(self, record: GatewayRecord) -> State:
        def look() -> State:
            with engine() as api:
                filters = {"id": record.handle, "label": f"cellblock.gateway={self.key}"}
                found = api.containers(filters=filters)
            if not found:
                return State.ENDED
            return State.PAUSED if found[0]["State"] == "paused" else State.RUNNING

        return await in_background(look)

    @override
    async def logs(self, record: GatewayRecord | None) -> str:
        def read(container: str) -> bytes:
            with engine() as api:
                return bytes(api.logs(container, tail=500))

        if record and await self.state(record) is not State.ENDED:
            output = await in_background(partial(read, record.handle))
        elif self._output_of_start:
            output = await in_background(self._output_of_start.read)
        else:
            raise NotFound("No gateway is running for this workspace.")
        return output.decode(errors="replace")

    @override
    async def remove(self) -> bool:
        def remove() -> bool:
            with engine() as api:
                was_running = remove_labelled(api, f"cellblock.gateway={self.key}")
                remove_labelled(api, f"cellblock.proxy={self.key}")
                own = self.folder, volumes.workspace_records(self.settings)
                volumes.remove_unused(api, self.settings.home, wanted=own)
                return was_running

        return await in_background(remove)

    @override
    def finish_start(self) -> None:
        if self._output_of_start:
            self._output_of_start.close()
        self._output_of_start = None

    @override
    def close(self) -> None:
        if self._tunnel:
            self._tunnel.close()
        self._tunnel = None

    def _run_gateway(self, record: GatewayRecord) -> None:
        settings = self.settings
        direct = ["/".join(parts) or "." for parts in self.workspace.rules.direct]
        gateway = spec.gateway(settings, direct, spec.data_folders(settings))
        environment = gateway.environment | {
            "CELLBLOCK_CONTROLLER_DIGEST": hashlib.sha256(record.token.encode()).hexdigest(),
            "CELLBLOCK_IDLE_EXIT": str(settings.gateway_idle_timeout),
        }
        mounts = self._mounts(gateway)
        with engine() as api:
            info = api.info()
            config = render.host_config(gateway, info["NCPU"]) | {"Mounts": mounts}
            if tunnel.is_needed(settings, info):
                tunnel.docker_command()  # Without it, there is no use in starting anything.
                record.url, environment["CELLBLOCK_SOCKET"] = THROUGH_EXEC, tunnel.SOCKET_INSIDE
            else:
                socket_folder = self._socket_folder()
                mounts.append(render.bind(socket_folder, str(spec.SOCKET.parent)))
                record.url = f"unix://{socket_folder / spec.SOCKET.name}"
            if settings.allow_hosts:
                environment |= LIVENESS
                # Shared in this way, a volume is removed with whichever container ends last.
                config["VolumesFrom"] = [f"{self._run_proxy(api)}:ro"]
            record.handle = self._create(api, "gateway", environment, config)
            self._output_of_start = Output(api, record.handle)
            api.start(record.handle)

    def _run_proxy(self, api: Any) -> str:
        proxy = spec.proxy(self.settings)
        config = render.host_config(proxy, 0) | {"Mounts": self._mounts(proxy)}
        # In a VM, only a volume can hold a socket.
        config["Mounts"].append({"Type": "volume", "Target": spec.EGRESS_FOLDER})
        container = self._create(api, "proxy", proxy.environment | LIVENESS, config)
        api.start(container)
        return container

    def _mounts(self, container: spec.ContainerSpec) -> list[dict[str, Any]]:
        """All but the folders of sockets, which each of their two ends must be given."""
        mounts: list[dict[str, Any]] = []
        for mount in container.mounts:
            if isinstance(mount, spec.HostFolder):
                mounts.append(render.bind_folder(mount))
            elif mount.name == "workspace":
                records = volumes.workspace_records(self.settings)
                mounts.append(volumes.mount(mount, records, self.settings))
            elif mount.outlasts_container:
                mounts.append(volumes.mount(mount, self.folder, self.settings))
            elif mount.name not in ("socket", "egress"):
                mounts.append({"Type": "volume", "Target": mount.target})
        return mounts

    def _socket_folder(self) -> Path:
        """Open to the gateway's uid, which is not ours. On each side its parent is private."""
        folder = self.folder / "socket"
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        return folder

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
