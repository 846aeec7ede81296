"""Describing the sandbox, and looking at, warming up and stopping its gateway."""

import asyncio
from contextlib import suppress

from cellblock.backends import Backend
from cellblock.backends.backend import PythonUnusable
from cellblock.controller.parts import Parts
from cellblock.controller.table import handles
from cellblock.errors import CellblockError
from cellblock.gateway.protocol import About, Capability
from cellblock.injected import prelude
from cellblock.models import operations as ops
from cellblock.models.base import Done, Nothing
from cellblock.models.gateways import Description, GatewayStatus
from cellblock.sanitiser import sanitise
from cellblock.workspace.opener import WORKSPACE_ALIAS, shown


@handles(ops.DESCRIBE)
async def _describe(parts: Parts, _: Nothing) -> Description:
    settings, fallback = parts.settings, None
    contained: bool | None = settings.backend == "docker"
    try:
        await parts.backend.preflight()
    except PythonUnusable as problem:
        fallback = str(problem)
    if settings.backend == "external":
        contained = None
        with suppress(CellblockError):
            if gateway := await parts.backend.health():
                contained = gateway.can(Capability.CONTAINED)
    hidden, read_only, review = (
        await asyncio.to_thread(parts.workspace.protected, 20) if contained else ({}, [], [])
    )
    return Description(
        contained=contained,
        tool_mode="bash-only" if fallback else settings.tool_mode,
        fallback=fallback,
        kernel_mode=settings.kernel_mode,
        timeout=settings.timeout_for(None),
        max_output_bytes=settings.max_output_bytes,
        allow_hosts=settings.allow_hosts,
        hidden=list(hidden),
        hidden_because=hidden,
        read_only=list(read_only),
        review=list(review),
        direct=[shown(folder) for folder in parts.workspace.rules.direct],
        workspace_alias=WORKSPACE_ALIAS if contained and parts.workspace.has_alias else None,
        packages=settings.packages,
        memory=settings.memory if settings.backend == "docker" else None,
        helpers=prelude.describe_helpers(),
    )


@handles(ops.GATEWAY_STATUS)
async def _gateway_status(parts: Parts, _: Nothing) -> GatewayStatus:
    backend = await _running_backend(
        parts,
    )
    gateway = backend.gateway if backend else None
    about = gateway.about if gateway else About()
    return GatewayStatus(
        running=gateway is not None,
        has_other_settings=backend not in (None, parts.backend),
        backend=parts.settings.backend,
        workspace=str(parts.workspace.root),
        url=gateway.api.url if gateway else None,
        capabilities=about.capabilities,
        landlock=about.landlock,
    )


@handles(ops.GATEWAY_LOGS)
async def _gateway_logs(parts: Parts, _: Nothing) -> Done:
    backend = (
        await _running_backend(
            parts,
        )
        or parts.backend
    )
    return Done(text=sanitise(await backend.logs()))


@handles(ops.WARM_UP)
async def _warm_up(parts: Parts, _: Nothing) -> Done:
    parts.follow_jobs()
    await parts.sessions.warm_up()
    return Done(text="The gateway is ready.")


@handles(ops.STOP_GATEWAY)
async def _stop_gateway(parts: Parts, _: Nothing) -> Done:
    parts.audit.note("gateway_stop")
    stopped = [await each.shutdown() for each in (*parts.backend.others(), parts.backend)]
    await parts.sessions.mark_sessions_lost()
    return Done(text="Stopped the gateway." if any(stopped) else "No gateway was running.")


async def _running_backend(parts: Parts) -> "Backend | None":
    """That of these settings, or else one that the workspace was given under earlier ones."""
    for backend in (parts.backend, *parts.backend.others()):
        if await backend.health():
            return backend
    return None
