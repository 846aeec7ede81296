"""Runs the probes in sessions of the doctor's own, and judges what they find."""

import json
import secrets
import shlex
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from importlib import resources
from ipaddress import ip_address, ip_network
from typing import Any

from cellblock.backends.docker.engine import engine
from cellblock.client.transport import Transport, transport_for
from cellblock.errors import CallFailed, CellblockError, NotFound
from cellblock.frontends.doctor.files import Trial, hidden_check
from cellblock.frontends.doctor.report import Check, Report
from cellblock.models import operations as ops
from cellblock.models.base import Nothing
from cellblock.models.calls import BashRequest, Cell, Chunk, ExecuteRequest, Progress, Result
from cellblock.models.gateways import Description
from cellblock.models.sessions import SessionRef
from cellblock.settings import Settings

Probes = dict[str, dict[str, Any]]

FULL_LANDLOCK = 6
RESTART = "Run `cellblock gateway stop` (under compose, scripts/up) to get a new gateway."
POLICY = f"Undo any change to the container's policy, as in compose.yaml. {RESTART}"
IMAGE = f"Use cellblock's own image, or one built on it that leaves its files alone. {RESTART}"
PROBES = resources.files("cellblock.injected") / "probes.py"
GUARANTEES = {
    "network": ("There is no interface but loopback.", POLICY),
    "proxy": ("A host outside allow_hosts is refused.", f"See that the proxy runs. {RESTART}"),
    "filesystem": ("The root is read-only, and the temporary folders have size limits.", POLICY),
    "mounts": ("Nothing unexpected is mounted, such as the artifact store.", POLICY),
    "privileges": ("Code has no capabilities, cannot gain any, and is under seccomp.", POLICY),
    "limits": (
        "Memory, CPU time and processes are limited.",
        f"See whether `docker info` warns of a missing cgroup controller. {POLICY}",
    ),
    "gateway": ("Code cannot reach the gateway's socket, token or process.", IMAGE),
    "environment": (
        "Code sees no variable with a secret's name but those in pass_env.",
        "Take it out of the image or the gateway's service, or list it in pass_env.",
    ),
    "workspace": ("Code runs there as a user that is not root.", IMAGE),
    "sessions": ("A session cannot signal, inspect or read another.", IMAGE),
    "processes": ("A session's processes end with it, detached ones too.", POLICY),
}


async def examine(settings: Settings) -> Report:
    checks: list[Check] = []
    try:
        async with aclosing(_checks(settings)) as found:
            async for check in found:
                checks.append(check)
    except CellblockError as error:
        fix = "Put that right, and run doctor again. `cellblock gateway logs` may say more."
        checks.append(Check.of("probes" if checks else "installation", "", [str(error)], fix))
    return Report(ok=all(check.status != "fail" for check in checks), checks=checks)


async def _checks(settings: Settings) -> AsyncGenerator[Check, None]:
    transport, began = transport_for(settings, keeps_spare=False), int(time.time())
    try:
        await transport.perform(ops.WARM_UP, Nothing())
        status = await transport.perform(ops.GATEWAY_STATUS, Nothing())
        detail = f"The {status.backend} backend's gateway answers for {status.workspace}."
        yield Check(name="installation", status="pass", detail=detail)
        if "contained" not in status.capabilities:
            problem = "This is a stock gateway: cellblock contains nothing that runs on it."
            yield Check.of("containment", "", [problem], "Use the docker backend, or compose.")
            return
        yield _landlock(status.landlock)
        description = await transport.perform(ops.DESCRIBE, Nothing())
        visit = Visit(transport, description)
        found = await visit.findings(settings, status.landlock)
        for name, (guarantee, fix) in GUARANTEES.items():
            if name in found:
                yield Check.of(name, guarantee, found[name], fix)
            else:
                yield Check(name=name, status="skip", detail=visit.skipped[name])
        yield hidden_check(description, found["hidden"])
        for check in await Trial(transport, description, visit.probe).checks():
            yield check
        yield _audit(settings, began)
    finally:
        await transport.close()


class Visit:
    """The pool gives sessions with these names room of their own, and so evicts nobody's."""

    def __init__(self, transport: Transport, description: Description) -> None:
        self._transport, self._description = transport, description
        self._prefix = f"~doctor-{secrets.token_hex(8)}"
        self.skipped = {"proxy": "allow_hosts is empty, so there is no proxy."}

    async def findings(self, settings: Settings, landlock: int) -> dict[str, list[str]]:
        """Run every probe. Returns the problems that each one found, by its name."""
        probes: Probes = {name: {} for name in GUARANTEES}
        probes["environment"] = {"passed": settings.pass_env}
        probes["hidden"] = {"paths": self._description.hidden}
        del probes["proxy"], probes["sessions"], probes["processes"]
        async with self._neighbour() as neighbour:
            if landlock >= FULL_LANDLOCK:
                probes["sessions"] = neighbour
            self.skipped["sessions"] = f"This needs Landlock {FULL_LANDLOCK}."
            with self._listener(settings) as unlisted:
                if unlisted:
                    probes["proxy"] = {"unlisted": unlisted}
                found = await self.probe(probes)
        return found | await self.probe({"processes": neighbour})

    async def probe(self, probes: Probes) -> dict[str, list[str]]:
        """Run these probes in the sandbox. Returns the problems that each found, by its name."""
        async with self._call("probe", probes) as events:
            [result] = [event async for event in events if isinstance(event, Result)]
        lines = [json.loads(line) for line in result.raise_for_status().stdout.splitlines()]
        return {name: [finding for probe, finding in lines if probe == name] for name in probes}

    @asynccontextmanager
    async def _neighbour(self) -> AsyncIterator[dict[str, Any]]:
        """A call that is under way, since with kernel_mode per-call there is no idle session."""
        async with self._call("neighbour", {"neighbour": {}}) as events:
            line = ""
            while not line.endswith("\n"):
                if isinstance(event := await anext(events), Result):
                    raise CallFailed(event.text)
                if isinstance(event, Chunk) and event.stream == "stdout":
                    line += event.text
            if isinstance(reported := json.loads(line)[1], str):
                raise CallFailed(reported)
            yield reported

    @asynccontextmanager
    async def _call(
        self, role: str, probes: Probes
    ) -> AsyncIterator[AsyncIterator[Progress | Result]]:
        source = f"# cellblock doctor\n{PROBES.read_text()}\nrun({probes!r})"
        session = f"{self._prefix}-{role}"
        if self._description.tool_mode == "bash-only":
            command = f"python3 -P -c {shlex.quote(source)}"
            events = self._transport.stream(
                ops.BASH, BashRequest(command=command, session=session, timeout=60)
            )
        else:
            events = self._transport.stream(
                ops.EXECUTE, ExecuteRequest(cells=[Cell(source)], session=session, timeout=60)
            )
        try:
            async with aclosing(events):
                yield events
        finally:
            with suppress(NotFound):
                await self._transport.perform(ops.CLOSE_SESSION, SessionRef(session=session))

    @contextmanager
    def _listener(self, settings: Settings) -> Iterator[str | None]:
        """The proxy is asked for nothing but this, in case it does let the request through."""
        with socket.socket() as listener:
            unlisted = None
            if self._description.allow_hosts:
                self.skipped["proxy"] = "This host has no address that the proxy could reach."
                with suppress(OSError, LookupError):
                    if not ip_address(address := _own_address(settings)).is_loopback:
                        listener.bind((address, 0))
                        listener.listen()
                        unlisted = f"{address}:{listener.getsockname()[1]}"
            yield unlisted


def _own_address(settings: Settings) -> str:
    if settings.url or settings.backend != "docker":
        return socket.gethostbyname(socket.gethostname())
    with engine() as api:
        [bridge, *_] = api.inspect_network("bridge")["IPAM"]["Config"]
    return str(bridge.get("Gateway") or ip_network(bridge["Subnet"])[1])


def _landlock(version: int) -> Check:
    if version >= FULL_LANDLOCK:
        return Check(name="landlock", status="pass", detail=f"The host has version {version}.")
    problem = (
        f"The host has version {version}, so sessions can signal one another."
        if version > 1
        else "The host has no Landlock, so sessions can signal, inspect and read one another."
    )
    fix = "Use Linux 6.12 or newer with landlock in its `lsm=` list, and a current Docker."
    return Check(name="landlock", status="warn", detail=problem, fix=fix)


def _audit(settings: Settings, began: float) -> Check:
    path = settings.home / "audit.jsonl"
    status = path.stat() if path.exists() else None
    has_grown = status and status.st_size and status.st_mtime >= began
    if settings.url and not has_grown:
        return Check(name="audit", status="skip", detail="The log is on the controller's host.")
    problems = [] if has_grown else [f"the probes were not recorded in {path}"]
    if status and status.st_mode & 0o077:
        problems.append(f"{path} is open to other users")
    fix = f"Make {path} an ordinary file with mode 0600."
    return Check.of("audit", "Calls are recorded, in a private file.", problems, fix)
