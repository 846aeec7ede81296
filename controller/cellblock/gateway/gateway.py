"""A gateway that has answered, and the kernels that it has."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellblock.errors import GatewayError
from cellblock.gateway.api import Api, KernelGone, OutOfDescriptors, Unreachable


@dataclass(eq=False)
class Gateway:
    api: Api
    about: dict[str, Any]  # What our own gateway says of itself; empty for a stock one.
    outbox: Path  # Where this process finds the sessions' $ARTIFACTS folders.

    @property
    def is_ours(self) -> bool:
        return bool(self.about)

    async def all_states(self) -> dict[str, str]:
        """Jupyter's word for each kernel, such as `busy`. Only a gateway that we start will say."""
        models = await self.api.request("GET", "/api/kernels", shape=list)
        return {model["id"]: model["execution_state"] for model in models}

    async def states(self, kernel_ids: Collection[str]) -> dict[str, str]:
        """It has those of these kernels that exist, and may have others."""
        if self.is_ours:
            return await self.all_states()
        found = {}
        for kernel_id in kernel_ids:
            with suppress(KernelGone):
                model = await self.api.request("GET", f"/api/kernels/{kernel_id}")
                found[kernel_id] = str(model.get("execution_state"))
        return found

    async def end_kernel(self, kernel_id: str) -> None:
        """If this fails, the kernel's lease or its gateway's end will see to it."""
        for pause in (0.05, 0.2, 0.5, 2, 0):
            try:
                await self.api.request("DELETE", f"/api/kernels/{kernel_id}")
                return
            except (KernelGone, Unreachable, OutOfDescriptors):
                return
            except GatewayError:  # A stock gateway answers 500 while it restarts a dead kernel.
                await asyncio.sleep(pause)
