"""A gateway that has answered: what it can do, and the kernels that it has."""

import asyncio
import functools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from cellblock.errors import GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.api import REQUEST_SECONDS, Api, KernelGone, OutOfDescriptors, Unreachable
from cellblock.gateway.protocol import About, Capability, KernelModel

T = TypeVar("T")

# How long a gateway that has stopped answering is given to hear that a kernel is no longer needed.
SILENT_SECONDS = 0.1


@dataclass(eq=False)
class Gateway:
    """One object stands for one run of a gateway, so `is` tells whether it has been replaced."""

    api: Api
    about: About
    # For a gateway that cannot send $ARTIFACTS: a folder on this host that its kernels may share.
    outbox: Path

    def can(self, capability: Capability) -> bool:
        """Whether it said that it has this capability. A stock gateway has none."""
        return capability in self.about.capabilities

    async def all_kernels(self) -> dict[str, KernelModel]:
        """By id. Only a gateway that cellblock starts will list them."""
        models = await self.api.request("GET", "/api/kernels", shape=list)
        return {model.id: model for model in (parse(KernelModel, each) for each in models)}

    async def kernels(self, kernel_ids: Collection[str]) -> dict[str, KernelModel]:
        """It has those of these kernels that exist, and may have others."""
        if self.can(Capability.EXACT_STATE):
            return await self.all_kernels()
        found = {}
        for kernel_id in kernel_ids:
            with suppress(KernelGone):
                found[kernel_id] = await self.kernel(kernel_id)
        return found

    async def kernel(self, kernel_id: str) -> KernelModel:
        """Raises `KernelGone`."""
        return parse(KernelModel, await self.api.request("GET", f"/api/kernels/{kernel_id}"))

    async def take_refused_hosts(self) -> list[str]:
        """Each `host:port` that the proxy has refused since this was last asked."""
        if not self.can(Capability.CONTAINED):
            return []
        answer = await self.api.request("POST", "/api/cellblock/refusals")
        return parse(protocol.Refusals, answer).hosts

    async def abandon_kernel(self, kernel_id: str) -> None:
        """It ends as soon as it has no job and no client."""
        await self.api.request("POST", f"/api/cellblock/kernels/{kernel_id}/abandon", {})

    async def end_kernel(self, kernel_id: str) -> None:
        """If this fails, the kernel's lease or its gateway's end will see to it."""
        seconds = SILENT_SECONDS if self.api.is_silent else REQUEST_SECONDS
        for pause in (0.05, 0.2, 0.5, 2, 0):
            try:
                await self.api.request("DELETE", f"/api/kernels/{kernel_id}", seconds=seconds)
                return
            except (KernelGone, Unreachable, OutOfDescriptors):
                return
            except GatewayError:  # A stock gateway answers 500 while it restarts a dead kernel.
                await asyncio.sleep(pause)


class VersionMismatch(GatewayError):
    """The gateway is cellblock's, from a release that speaks another protocol."""


def read_about(kernel_specs: Any) -> About:
    """What a gateway's answer to `GET /api/kernelspecs` says of it. Raises `VersionMismatch`."""
    try:
        about = kernel_specs["kernelspecs"]["python3"]["spec"]["metadata"][protocol.METADATA_KEY]
        version = about.get("protocol", 0)  # The first release had no number.
    except (LookupError, TypeError, AttributeError):
        return About()
    if version != protocol.VERSION:
        raise VersionMismatch(
            f"The gateway speaks version {version!r:.20} of cellblock's protocol, and this "
            f"controller version {protocol.VERSION}. Build the gateway's image again with this "
            "release: `cellblock image build`, or under compose `docker compose up --build`."
        )
    return parse(About, about)


def parse(kind: type[T], value: Any) -> T:
    """One of the protocol's types, from JSON that a gateway sent, and that may be anything."""
    try:
        parsed: T = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except ValidationError:
        raise GatewayError(
            f"The gateway does not answer like a Jupyter gateway: it sent no {kind.__name__}."
        ) from None
    return parsed


_adapter = functools.cache(TypeAdapter)
