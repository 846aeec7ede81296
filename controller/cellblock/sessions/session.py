"""One session: its kernel, and the truth about what became of its variables.

The pool sees to it that only one task, in one process, is in these methods at a time.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from cellblock.cancellation import Stop
from cellblock.errors import Conflict, GatewayError
from cellblock.kernel.execution import UNEXPLAINED, Execution
from cellblock.kernel.kernel import Kernel, OnOutput
from cellblock.sessions.launcher import Launcher, lease_of
from cellblock.sessions.records import Record

TOO_MANY_RESTARTS = "Python kernel restarted too many times in this session"
GATEWAY_GONE = "the gateway was stopped or replaced"
# How long after a cell's deadline the gateway kills it by itself, should this process be gone.
GATEWAY_PATIENCE = 5


class Session:
    def __init__(self, record: Record, launcher: Launcher) -> None:
        self.record = record
        self.kernel: Kernel | None = None
        self.save: Callable[[], None] = lambda: None
        self.is_one_off = False
        self._before_ending: Callable[[], Awaitable[None]] | None = None
        self._launcher, self._settings = launcher, launcher.settings

    async def prepare(self, env: dict[str, str] | None = None, reset: bool = False) -> Kernel:
        """Make sure of a live kernel."""
        record = self.record
        if reset and not record.checkpoints:
            await self.end()
        await self.reconnect()
        if env is not None and env != record.env:
            if record.kernel and not reset:
                raise Conflict(
                    f"Session {record.name!r} is running with another env. "
                    "Send the same env, or none, or use reset to start it again."
                )
            record.env = env
        if reset:
            record.deaths = 0
            record.clear_news()
        if record.deaths > 1:
            raise Conflict(f"{TOO_MANY_RESTARTS}. Use reset to start it again.")
        record.idle_timeout = self._settings.idle_timeout
        if reset or not self.kernel:
            record.started = time.time()
        if not self.kernel:
            return self.adopt(await self._launcher.start(record))
        if reset:
            await self._launcher.restart(self.kernel, record)
        return self.kernel

    def adopt(self, kernel: Kernel) -> Kernel:
        self.kernel = kernel
        self.record.kernel, self.record.gateway = kernel.id, self._launcher.backend.key
        self.record.idle_timeout = self._settings.idle_timeout
        return kernel

    async def reconnect(self) -> None:
        """Find out how the kernel stands, if there is one. It is left idle, or given up."""
        record, kernel = self.record, self.kernel
        if not record.kernel:
            return
        current = self._launcher.backend.gateway  # The pool acquired it for this turn.
        if (
            kernel
            and kernel.gateway is current
            and kernel.connection.is_usable
            and not record.running
        ):
            return
        if kernel and kernel.connection.death:
            await self.tend_death()
            return
        was_running = record.running
        if await self._reattach() and was_running:
            record.tell(
                "The previous call was cut off with its controller. Its cell has been stopped, "
                "and may have run in part."
            )

    async def tend_death(self) -> None:
        """See to a kernel that died between calls. This starts no gateway."""
        if self.kernel and (death := self.kernel.connection.death):
            await self._recover(f"the kernel died between calls: {death}")

    async def run(
        self,
        code: str,
        stop: Stop,
        on_output: OnOutput,
        *,
        seconds: float,
        label: str,
        is_first: bool,
        history: bool = True,
        notebook: bool = False,
    ) -> Execution:
        """Run one cell. `label` says, for a later notice, which one it was."""
        record = self.record
        terms = lease_of(record) | {
            "limit": seconds + self._settings.interrupt_grace + GATEWAY_PATIENCE,
            "label": label,
            "rescue": self._settings.rescue and not self.is_one_off,
            "notebook": notebook,
        }
        # A later cell would find none of what the earlier ones did, so it is not sent again.
        for may_retry in (is_first, False):
            kernel = self.kernel or await self.prepare()
            record.running = True
            self.save()
            try:
                execution = await kernel.run(code, stop, on_output, history=history, terms=terms)
            except Exception:  # The output could not be taken, and the cell may still be running.
                await self._settle(Execution(disconnected=True), "in mid-cell")
                raise
            # Our gateway delivers all that a kernel said before it tells of its death.
            never_ran = kernel.gateway.is_ours and execution.death and not execution.started
            await self._settle(execution, "between calls" if never_ran else "in mid-cell")
            if not (never_ran and may_retry and not stop.reason and record.deaths < 2):
                break
        return execution

    async def end(self, cause: str | None = None) -> None:
        """End the kernel. Without a cause, it is what the caller asked for."""
        record, kernel, self.kernel = self.record, self.kernel, None
        if not record.kernel:
            return
        if self._before_ending:
            await self._before_ending()
        await self._launcher.end(record, kernel)
        record.kernel, record.running, record.checkpoints, record.collected = None, False, [], {}
        if cause:
            record.tell(f"Earlier variables are lost: {cause}.", "lost")

    async def close(self) -> None:
        """End the kernel, and forget that there was one."""
        await self.end()
        self.record = Record(name=self.record.name, cwd=self.record.cwd)

    @contextmanager
    def before_ending(self, action: Callable[[], Awaitable[None]]) -> Iterator[None]:
        self._before_ending = action
        try:
            yield
        finally:
            self._before_ending = None

    def disconnect(self) -> None:
        if self.kernel:
            self.kernel.connection.close()
        self.kernel = None

    def idle_cause(self) -> str:
        seconds = f"{self.record.idle_timeout:g} seconds"
        return f"the session was idle for more than {seconds} (the `idle_timeout` setting)"

    async def _settle(self, execution: Execution, when: str) -> None:
        record = self.record
        if execution.killed:
            await self._recover("the cell would not stop, so its kernel was killed", counts=False)
        elif execution.death:
            await self._recover(f"the kernel died {when}: {execution.death}")
        elif execution.disconnected:
            try:
                if await self._reattach():
                    record.tell(
                        "The connection to the gateway was lost, so the cell was stopped. It may "
                        "have run in part or in full, and some output may be missing."
                    )
            except GatewayError as error:
                cause = "the gateway was lost in mid-cell, so the cell could not be stopped"
                await self.end(f"{cause}. {error}".rstrip("."))
        else:
            record.running, record.deaths = False, 0

    async def _reattach(self) -> bool:
        """True if the kernel is still there, with its variables."""
        record = self.record
        self.disconnect()
        if record.gateway != self._launcher.backend.key:
            await self.end("the session was started on another gateway, with other settings")
            return False
        kernel = self.kernel = await self._launcher.attach(str(record.kernel))
        if not kernel:
            was_idle = record.is_expired and not record.running
            await self.end(self.idle_cause() if was_idle else GATEWAY_GONE)
            return False
        is_busy = kernel.model.get("execution_state") == "busy"
        if kernel.connection.is_usable and (
            is_busy or record.running or not kernel.gateway.is_ours
        ):
            probe = await kernel.wait_until_idle(interrupt=is_busy or record.running)
            if probe.killed:
                await self._recover(
                    "a cell that was cut off would not stop, and was killed", counts=False
                )
                return False
            if probe.disconnected:
                await self.end(GATEWAY_GONE)
                return False
            if not kernel.gateway.is_ours and probe.sender != record.sender:
                kernel.connection.death = UNEXPLAINED
        if kernel.connection.death:
            await self._recover(f"the kernel died: {kernel.connection.death}")
            return False
        record.running = False
        return True

    async def _recover(self, cause: str, *, counts: bool = True) -> None:
        """The kernel's process is gone. Go back to its rescue copy, or else say what is lost."""
        record, kernel = self.record, self.kernel
        record.running = False
        if kernel and kernel.gateway.is_ours:
            try:
                label = await kernel.replace_process("restore")
            except Conflict as refusal:
                why = refusal if self._settings.rescue else "the `rescue` setting is off"
                cause += "" if self.is_one_off else f". There was no rescue copy: {why}"
            except GatewayError:
                pass
            else:
                back_to = f"Variables were restored to how they stood after {label}"
                record.tell(f"{back_to}, since {cause}. Files were not rolled back.", "restored")
                return
        record.deaths += counts
        if kernel and record.checkpoints:
            with suppress(GatewayError, Conflict):
                await self._launcher.restart(kernel, record)
                kept = ", ".join(record.checkpoints)
                record.tell(
                    f"Earlier variables are lost: {cause}. Checkpoints remain: {kept}.", "lost"
                )
                return
        await self.end(cause)
