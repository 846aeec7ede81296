"""Waiting for the rescue copy, which is taken some time after a call has returned."""

import asyncio

from cellblock.controller import Controller
from cellblock.settings import Settings
from waiting import eventually


def kernels(**settings):
    """The gateway's model of each of its kernels."""

    async def ask():
        controller = Controller(Settings.load(**settings))
        models = await (await controller.backend.health()).all_kernels()
        await controller.close()
        return list(models.values())

    return asyncio.run(ask())


def await_rescue(**settings):
    """Until the gateway has tried to take a rescue copy of what the last call left."""
    eventually(lambda: not any(kernel.is_rescue_due for kernel in kernels(**settings)))
