"""When the trees are brought in step: before code runs, after it, and every second or so."""

import asyncio
import fcntl
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path

from cellblock.errors import CellblockError, GatewayError, StorageError
from cellblock.gateway.gateway import Gateway, read_about
from cellblock.gateway.protocol import Capability
from cellblock.models.files import Change
from cellblock.models.notices import Notice
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.sync.connection import connect
from cellblock.sync.engine import Engine
from cellblock.sync.report import Report, amount
from cellblock.sync.volume import Usage
from cellblock.workspace import Workspace, history

logger = logging.getLogger(__name__)

TICK_SECONDS = 1.0
CLOSING_SECONDS = 5
REST_PER_PASS = 3  # Where passes are slow, they take no more than a quarter of the time.
REST_PER_PASS_BETWEEN_CALLS = 9

# How long a file that is new on the host must keep its name before it crosses. At the start of a
# call, the call waits for that.
SETTLE_WHILE_RUNNING = 0.9
SETTLE_FOR_A_CALL_BESIDE_OTHERS = 0.25
SETTLE_FOR_A_CALL_ALONE = 0.02

# Code that only deletes still writes a little, as when Python caches a module.
_SLACK = Usage(1 << 20, 100)


class Need(Enum):
    """When a pass is worth making."""

    ALWAYS = auto()
    IF_HOST_CHANGED = auto()
    IF_UNATTENDED = auto()  # Something has changed, and no controller is running code.


class Activity:
    """One stretch of running code. Its changes and notices are complete once it has ended.

    They are those of the whole sandbox for that time, so activities that overlap share them.
    """

    def __init__(
        self, entry: history.Entry | None = None, stop: Callable[[], object] = int
    ) -> None:
        self.mark: int | None = None  # Set it to what the gateway said when the code had ended.
        self.entry, self.stop = entry, stop
        self.report: Report | None = None
        self.usage_at_start = Usage(0, 0)
        self.was_stopped = self.has_ended = False
        self.warnings: list[Notice] = []

    @property
    def changes(self) -> list[Change]:
        """The first of the paths that crossed or were held, for a result."""
        return self.report.changes() if self.report else []

    @property
    def notices(self) -> list[Notice]:
        """What crossed and what did not, and then any trouble with the passes themselves."""
        return [*self.report.notices(), *self.warnings] if self.report else self.warnings

    def add(self, report: Report) -> None:
        """Count in a pass that ended while this was running."""
        self.report = self.report or Report()
        self.report.add(report)


class Sync:
    """Runs the engine's passes one after another, on a thread of its own.

    `folder` holds the records of one volume. Without one, code runs in the host's own folder, and
    there is nothing to do. `reconnect` finds or starts a gateway, and calls `attach` with it.
    """

    def __init__(
        self,
        workspace: Workspace,
        settings: Settings,
        folder: Path | None,
        reconnect: Callable[[], Awaitable[None]],
    ) -> None:
        self._workspace, self._folder, self._reconnect = workspace, folder, reconnect
        self._engine = Engine(workspace, settings, folder) if folder else None
        self._thread = ThreadPoolExecutor(1, "cellblock-sync")
        self._passes: set[asyncio.Future[float]] = set()
        self._gateway: Gateway | None = None
        self._connected_to: Gateway | None = None  # The gateway of the latest pass to begin.
        self._active: list[Activity] = []
        self._untold = Activity()  # What crossed while no code ran. The next activity is told.
        self._timer: asyncio.TimerHandle | None = None
        self._next_tick = 0.0
        self._locks: dict[str, int] = {}

    def prepare(self) -> None:
        """Begin the first look at the host's folder, to overlap with the start of a gateway."""
        if self._engine and self._gateway is None:
            self._thread.submit(self._engine.look_at_host)

    async def attach(self, gateway: Gateway) -> None:
        """Use this gateway from now on. No code may run in it before its volume has been filled."""
        self._gateway = gateway
        if not gateway.can(Capability.CONTAINED):
            self._engine = None  # A stock gateway has no volume.
        if self._engine is None or self._folder is None:
            return
        if "users" not in self._locks:
            fcntl.flock(self._lock("users"), fcntl.LOCK_SH)
            (self._folder / "uncrossed").touch()
        if self._connected_to is not gateway or self._engine.volume is None:
            await self._settle_and_pass(Need.ALWAYS)
        if self._timer is None:
            self._next_tick = time.monotonic() + TICK_SECONDS
            self._tick()

    @asynccontextmanager
    async def running(
        self, session: str | None, summary: str, stop: Callable[[], object]
    ) -> AsyncIterator[Activity]:
        """Keep the trees in step while the block runs code. `stop` is called if it writes too much.

        Entering raises if the volume cannot be given what the host has. A failure after that
        becomes a notice, since the code has run.
        """
        engine = self._engine
        if engine is None:
            yield Activity()
            return
        if not self._is_idle() or not engine.is_quiet():
            await self.now(only_for_host=True)
        self._workspace.rules.check_direct()
        entry = self._workspace.history.entry("call", session=session, summary=summary)
        activity = Activity(entry, stop)
        self._begin(engine, activity)
        try:
            yield activity
        finally:
            activity.has_ended = True
            try:
                await self._fetch_what_code_wrote(engine, activity)
            finally:
                self._active.remove(activity)
                if not self._active and self._engine:
                    fcntl.flock(self._lock("running"), fcntl.LOCK_UN)

    async def now(self, *, only_for_host: bool = False) -> None:
        """Bring the trees in step, starting a gateway if need be. The next activity is told how.

        `only_for_host` prepares for code to run: it leaves the volume alone unless the host has
        something for it, and raises `Refused` while a direct folder exposes what is protected.
        """
        if self._engine is None:
            return
        need = Need.IF_HOST_CHANGED if only_for_host else Need.ALWAYS
        try:
            await self._settle_and_pass(need)
        except GatewayError:
            await self._reconnect()
            await self._settle_and_pass(need)
        if only_for_host:
            self._workspace.rules.check_direct()

    async def close(self) -> None:
        """Make a last pass if no code is left, within a deadline, and end the thread."""
        engine = self._engine
        if engine is None:
            return
        if self._timer:
            self._timer.cancel()
        with suppress(CellblockError, TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self._finish(engine)
        if volume := engine.volume:
            with suppress(OSError):  # This ends a pass that is under way.
                volume.wire.socket.shutdown(socket.SHUT_RDWR)
        closing = self._thread.submit(engine.close)
        self._thread.shutdown(wait=False)
        self._engine = None
        while self._locks:
            os.close(self._locks.popitem()[1])
        await asyncio.wait([asyncio.wrap_future(closing)], timeout=TICK_SECONDS)

    async def _finish(self, engine: Engine) -> None:
        """If no code is left that could write, note that the volume may be removed one day."""
        gateway = self._gateway
        if "users" not in self._locks or not gateway or gateway.api.is_silent or not engine.volume:
            return
        if not read_about(await gateway.api.request("GET", "/api/kernelspecs")).is_in_use:
            await self._last_pass(engine)

    async def finish_before_stop(self, find: Callable[[], Awaitable[Gateway | None]]) -> None:
        """Fetch what code has written. What it writes after that is cut off, as the stop would."""
        engine, folder = self._engine, self._folder
        if not engine or not folder or self._active or not (folder / "uncrossed").exists():
            return
        with suppress(CellblockError, TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                if gateway := await find():
                    self._gateway = gateway
                    await self._last_pass(engine)
        if "users" in self._locks and not self._active:
            os.close(self._locks.pop("users"))  # So that the next gateway marks the volume again.

    async def _last_pass(self, engine: Engine) -> None:
        await self._pass(None, SETTLE_WHILE_RUNNING)
        is_in_step = not engine.has_pending and not engine.is_over_limit
        if self._folder and is_in_step and not self._active and _take_alone(self._lock("users")):
            (self._folder / "uncrossed").unlink(missing_ok=True)

    def _is_idle(self) -> bool:
        return not self._passes and self._connected_to is self._gateway

    async def _settle_and_pass(self, need: Need) -> None:
        is_alone = self._nobody_runs_code()
        settle = SETTLE_FOR_A_CALL_ALONE if is_alone else SETTLE_FOR_A_CALL_BESIDE_OTHERS
        seconds = await self._pass(None, settle, need)
        if seconds:
            await asyncio.sleep(seconds)
            await self._pass(None, settle, need)

    def _begin(self, engine: Engine, activity: Activity) -> None:
        activity.report, self._untold.report, self._untold.entry = self._untold.report, None, None
        if engine.volume:
            activity.usage_at_start = engine.volume.usage
        if not self._active:
            fcntl.flock(self._lock("running"), fcntl.LOCK_SH)
            self._next_tick = time.monotonic() + TICK_SECONDS
        self._active.append(activity)
        if self._timer is None:
            self._tick()

    async def _fetch_what_code_wrote(self, engine: Engine, activity: Activity) -> None:
        volume = engine.volume
        is_unchanged = (
            volume is not None and activity.mark is not None and activity.mark == volume.mark
        )
        if is_unchanged and self._is_idle() and not engine.has_pending:
            return
        is_silent = self._gateway is not None and self._gateway.api.is_silent
        try:
            async with asyncio.timeout(0 if is_silent else None):
                await self._pass(activity, SETTLE_WHILE_RUNNING)
        except (CellblockError, TimeoutError) as error:
            reason = str(error) or "The sandbox does not answer."
            text = f"What this call wrote may not be in the user's folder yet. {reason}"
            activity.warnings.append(Notice("files_not_in_step", text, reason=reason))
        if engine.volume and engine.is_over_limit:
            activity.warnings.append(
                _full(engine.volume.usage, engine.limits, activity.was_stopped)
            )

    def _tick(self) -> None:
        """One timer serves all calls, so that a quick call need not set and cancel its own."""
        self._timer = None
        if self._engine is None or not (self._active or self._engine.volume):
            return
        if time.monotonic() >= self._next_tick:
            self._next_tick = time.monotonic() + TICK_SECONDS
            if not self._passes:
                need = Need.ALWAYS if self._active else Need.IF_UNATTENDED
                passing = self._start_pass(None, SETTLE_WHILE_RUNNING, need)
                passing.add_done_callback(partial(self._after_tick, time.monotonic()))
        delay = min(self._next_tick - time.monotonic(), TICK_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _after_tick(self, began: float, passing: "asyncio.Future[float]") -> None:
        now = time.monotonic()
        rest = (now - began) * (REST_PER_PASS if self._active else REST_PER_PASS_BETWEEN_CALLS)
        self._next_tick = max(self._next_tick, now + min(rest, 10 if self._active else 60))

    def _stop_what_writes_too_much(self) -> None:
        engine = self._engine
        if engine is None or engine.volume is None:
            return
        usage = engine.volume.usage
        for activity in self._active:
            if activity.has_ended:
                continue
            bounds = zip(usage, engine.limits, activity.usage_at_start, _SLACK, strict=True)
            if any(used > max(limit, before + slack) for used, limit, before, slack in bounds):
                activity.was_stopped = True
                activity.stop()

    async def _pass(
        self,
        activity: Activity | None,
        settle: float,
        need: Need = Need.ALWAYS,
    ) -> float:
        return await asyncio.shield(self._start_pass(activity, settle, need))

    def _start_pass(
        self, activity: Activity | None, settle: float, need: Need
    ) -> "asyncio.Future[float]":
        """It runs to its end, whoever stops waiting for it."""
        if self._engine is None:
            raise GatewayError("This sandbox has been closed.")
        if self._gateway is None:
            raise GatewayError("No gateway has been started.")
        gateway, report = self._gateway, Report()
        # The newest, or a job that runs all day would be credited with what calls write beside it.
        author = activity or next(reversed(self._active), None)
        if self._untold.entry is None:
            self._untold.entry = self._workspace.history.entry("call", summary="(between calls)")
        entry = author.entry if author and author.entry else self._untold.entry
        step = partial(self._step, self._engine, gateway, entry, report, settle, need)
        passing = asyncio.get_running_loop().run_in_executor(self._thread, step)
        self._passes.add(passing)
        passing.add_done_callback(partial(self._tell, report))
        return passing

    def _step(
        self,
        engine: Engine,
        gateway: Gateway,
        entry: history.Entry,
        report: Report,
        settle: float,
        need: Need,
    ) -> float:
        if gateway.api.socket is None:
            raise GatewayError("A sandbox with a volume must be reached through its Unix socket.")
        if self._connected_to is not gateway:
            engine.disconnect()
        self._connected_to = gateway
        line = partial(connect, gateway.api.socket, gateway.api.token)
        only_for_host = need is Need.IF_HOST_CHANGED
        try:
            # In this order, what another controller's call wrote is left for it to report.
            if need is Need.IF_UNATTENDED and not (engine.has_news() and self._nobody_runs_code()):
                return 0
            return engine.step(line, entry, report, settle=settle, only_for_host=only_for_host)
        except OSError as error:
            raise StorageError(f"Cannot keep the workspace in step: {error}.") from error

    def _tell(self, report: Report, passing: "asyncio.Future[float]") -> None:
        self._passes.remove(passing)
        if not passing.cancelled() and (error := passing.exception()):
            logger.debug("a pass over the workspace failed: %r", error)
        for activity in self._active or [self._untold]:
            activity.add(report)
        self._stop_what_writes_too_much()

    def _lock(self, name: str) -> int:
        """Controllers share "users" while they are open, and "running" while they run code."""
        assert self._folder
        if name not in self._locks:
            path = private_folder(self._folder) / f"{name}.lock"
            self._locks[name] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._locks[name]

    def _nobody_runs_code(self) -> bool:
        assert self._folder
        with open(private_folder(self._folder) / "running.lock", "ab") as file:
            return _take_alone(file.fileno())


def _take_alone(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _full(usage: Usage, limits: Usage, was_stopped: bool) -> Notice:
    if usage.bytes > limits.bytes:
        excess = f"{amount(usage.bytes)}, and max_workspace_bytes is {amount(limits.bytes)}"
    else:
        excess = f"more than the {limits.entries:,} files and folders of max_workspace_entries"
    text = (
        f"{'The call was stopped. ' if was_stopped else ''}The workspace, $ARTIFACTS and installed "
        f"packages hold {excess}. Delete some: until then, nothing new reaches the user's folder."
    )
    return Notice(
        "workspace_full", text, bytes=usage.bytes, entries=usage.entries, stopped=was_stopped
    )
