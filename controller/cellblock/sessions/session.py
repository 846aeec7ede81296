"""One session: its kernel, and the truth about what became of its variables."""

import secrets
import time
from contextlib import suppress
from typing import Any

from cellblock.cancellation import Stop, to_the_end
from cellblock.errors import Busy, Conflict, GatewayError
from cellblock.gateway.protocol import Capability, ExecutionOptions, Position
from cellblock.kernel.execution import UNEXPLAINED
from cellblock.kernel.kernel import Action, Kernel
from cellblock.kernel.running import RunningCell
from cellblock.models.calls import State
from cellblock.models.notices import Notice
from cellblock.sessions import losses
from cellblock.sessions.lock import SessionLock
from cellblock.sessions.losses import Cause
from cellblock.sessions.record import CollectedFile, RecentCall, Record, beginning_of
from cellblock.sessions.setup import KernelSetup, Ready, options_for
from cellblock.sessions.state import SessionState
from cellblock.sessions.store import RecordFile
from cellblock.sessions.transcript import Transcript

MAX_PENDING_NOTICES = 10
MAX_RECENT_CALLS = 10
# How long after a cell's deadline the gateway kills it by itself, should this process be gone.
KILL_MARGIN_SECONDS = 5


class Session:
    """The only writer of a session's `state` and `record`; anyone may read them.

    Its methods are for whoever holds `lock`, which `Pool.acquire` sees to. A call goes: `check`,
    `prepare`, `begin_call`, and for each cell `send` and `settle`. Whenever the variables are lost
    or put back, a notice stays in the record until a result has carried it to a caller.
    """

    def __init__(self, name: str, cwd: str, file: RecordFile | None, setup: KernelSetup) -> None:
        self.record = Record(name=name, cwd=cwd)
        self.state = SessionState.NO_KERNEL
        self.kernel: Kernel | None = None  # None also while it is another process's to look after.
        self.lock = SessionLock(file)
        self.is_one_off = False  # It ends with its call.
        self._file, self._setup = file, setup
        self._backend, self._settings = setup.backend, setup.backend.settings

    # The record

    def load(self) -> None:
        """Catch up with what other processes have done. Raises `StorageError`."""
        stored = self._file.read_if_changed() if self._file else None
        if not self._file or stored is None:
            return
        if stored.is_blank:
            self._file.write(stored)  # Or no other process could find its call, to interrupt it.
        is_same_kernel = (stored.turn, stored.kernel) == (self.record.turn, self.record.kernel)
        if not is_same_kernel:
            self.disconnect()
            self._become(SessionState.NO_KERNEL)
        self.record = stored
        if stored.kernel and not is_same_kernel:
            self._become(SessionState.CUT_OFF if stored.running else SessionState.DETACHED)

    def save(self) -> None:
        """Write a named session's record, or delete the file if the record is blank."""
        if self._file and self.record.is_blank:
            self._file.delete()
        elif self._file:
            self._file.write(self.record)

    def add_notice(self, notice: Notice, state: State = "kept") -> None:
        """For the next result. A loss outranks a restore, and other notices displace neither."""
        notices = list(dict.fromkeys([*self.record.notices, notice]))
        if len(notices) > MAX_PENDING_NOTICES:
            others = [each for each in notices if each.code not in losses.ABOUT_VARIABLES]
            notices.remove((others or notices)[0])
        self.record.notices = notices
        if state != "kept" and self.record.state != "lost":
            self.record.state = state
        if state != "kept":
            self.transcribe({"note": str(notice)})

    def transcribe(self, entry: dict[str, Any]) -> None:
        """Add a cell or a note to what an export of the session will have."""
        if not self.is_one_off:
            self._transcript(self.record).append(entry, is_first_call=self.record.calls <= 1)

    def clear_notices(self) -> None:
        """A result has carried them, or the caller has chosen to replace the variables."""
        self.record.state, self.record.notices = "kept", []

    def mark_used(self) -> None:
        """Start the idle timeout again, and go last in the order of eviction."""
        self.record.last_used = time.time()

    def note_collected(
        self, stamp: str, files: dict[str, CollectedFile], artifact_ids: dict[str, str]
    ) -> None:
        """Remember which files in $ARTIFACTS are in the store."""
        self.record.outbox_stamp = stamp
        self.record.collected, self.record.collected_ids = files, artifact_ids

    # Getting a kernel

    async def check(self, env: dict[str, str] | None, reset: bool) -> None:
        """Raises `Conflict` for a call that this session cannot take. It starts no kernel."""
        if reset:
            await self._require_no_job()
            return
        await self.reconnect()
        if self.record.kernel and env is not None and env != self.record.env:
            raise Conflict(
                f"Session {self.record.name!r} is running with another env. "
                "Send the same env, or none, or use reset to start it again."
            )
        if self.record.deaths > 1:
            raise Conflict(
                "Python kernel restarted too many times in this session. "
                "Use reset to start it again."
            )

    async def prepare(self, env: dict[str, str] | None = None, reset: bool = False) -> Kernel:
        """Make sure of an idle kernel, for a call that `check` has allowed."""
        record = self.record
        if reset and not record.checkpoints:
            await self.end()
        await self.reconnect()
        self._change_env(record.env if env is None else env)
        record.idle_timeout = self._settings.idle_timeout
        if reset:
            record.deaths = 0
            self.clear_notices()
            self._transcript(record).start_again()
        if reset or not self.kernel:
            record.started = time.time()
        if not self.kernel:
            return self._adopt(await self._setup.start(record))
        if reset:
            return self._adopt(await self._setup.restart(self.kernel, record))
        return self.kernel

    async def reconnect(self) -> None:
        """Find out how the kernel stands. The session is left IDLE, or with NO_KERNEL.

        A cancellation waits for this: a rescue that was cut short would have happened, untold.
        Raises `Busy` while a job is running in it.
        """
        if self.record.job:
            await self._require_no_job()
        self._observe()
        if self.state not in (SessionState.IDLE, SessionState.NO_KERNEL):
            await to_the_end(self._reconnect())

    async def _reconnect(self) -> None:
        match self.state:
            case SessionState.DEAD:
                await self._recover_between_calls()
            case SessionState.DETACHED:
                await self._reattach()
            case SessionState.CUT_OFF:
                if await self._reattach():
                    self.add_notice(losses.CUT_OFF)

    async def check_idle(self) -> None:
        """Between calls: end it if it is due to end, or rescue it. This starts no gateway."""
        record = self.record
        self._observe()
        if await self._is_in_job():
            return
        if record.is_forgotten:
            await self.close()
        elif record.gateway != self._backend.key:
            return  # The gateway's lease ends it, unless a process with those settings does.
        elif record.is_expired:
            await self.end(losses.idle(record.idle_timeout))
        elif self.state is SessionState.DEAD:
            await self._recover_between_calls()
        elif self.kernel and self.state is not SessionState.IDLE:
            # A gateway that does not answer may be back, with this kernel, by the next call.
            gateway = await self._backend.health()
            if gateway and self.kernel.id not in await gateway.kernels([self.kernel.id]):
                await self.end(losses.GATEWAY_GONE)

    # Running cells

    def begin_call(self, code: str) -> None:
        """Count a call, whose first cell is `code`."""
        record = self.record
        record.calls += 1
        earlier = record.recent_calls[1 - MAX_RECENT_CALLS :]
        record.recent_calls = [*earlier, RecentCall(record.calls, 0, beginning_of(code))]

    async def send(
        self, code: str, stop: Stop, seconds: float, *, history: bool, is_notebook: bool
    ) -> RunningCell:
        """Begin the call's next cell. The caller reads it, finishes it, and then calls `settle`."""
        kernel, record = self.kernel or await self.prepare(), self.record
        number, cells, beginning = record.recent_calls[-1]
        record.recent_calls[-1] = RecentCall(number, cells + 1, beginning)
        options = self._options(Position(number, cells + 1))
        options.kill_after = seconds + self._settings.interrupt_grace + KILL_MARGIN_SECONDS
        options.notebook = is_notebook
        self._become(SessionState.RUNNING)
        self.save()  # If this process is killed, the next one must know to stop the cell.
        return await kernel.send(code, stop, options, history=history)

    async def settle(self, cell: RunningCell) -> None:
        """Take in how a cell ended. Afterwards its code is not running, or a notice says so."""
        execution = cell.execution
        if cell.never_ran:
            self._uncount_cell()
        if execution.killed:
            await self._recover(losses.KILLED, in_mid_cell=True, counts=False)
        elif execution.death:
            when = "between calls" if cell.never_ran else "in mid-cell"
            cause = losses.died(when, execution.death)
            await self._recover(cause, in_mid_cell=not cell.never_ran)
        elif execution.disconnected:
            await self._stop_lost_cell()
        else:
            self._become(SessionState.IDLE)
            self.record.deaths = 0
            if cell.report.rescue_stopped:
                self.add_notice(losses.rescue_stopped(cell.report.rescue_stopped))

    # Jobs

    def job_options(self, cell: int, *, is_notebook: bool) -> ExecutionOptions:
        """For a cell of the current call, from 1, that the gateway is to send by itself."""
        options = self._options(Position(self.record.calls, cell))
        options.notebook = is_notebook
        if not self.is_one_off:  # No controller is connected when the job ends.
            options.lease = self.record.idle_timeout
        return options

    def leave_to_job(self, job_id: str, cells: list[str]) -> None:
        """The gateway is running the current call's cells. Until it is done, calls are refused."""
        record = self.record
        record.job, record.recent_calls[-1] = (
            job_id,
            record.recent_calls[-1]._replace(cells=len(cells)),
        )
        note = f"The next {len(cells)} cells were started as job {job_id}, which has their outputs."
        self.transcribe({"note": note})
        unknown: dict[str, Any] = {
            "status": None,
            "execution_count": None,
            "outputs": [],
            "cut": False,
        }
        for code in cells:
            self.transcribe({"code": code} | unknown)
        self.clear_notices()
        self.disconnect()

    async def _require_no_job(self) -> None:
        if await self._is_in_job():
            raise Busy(
                f"Nothing ran: the session is busy with job {self.record.job}. Wait for that, "
                "kill it, or use another session."
            )

    async def _is_in_job(self) -> bool:
        """Asks the gateway, and starts none. A session counts as used for as long as it is."""
        record = self.record
        if not record.job:
            return False
        gateway = await self._backend.reach(record.gateway)
        if not gateway and not await self._backend.has_ended(record.gateway):
            return True  # Taking it for idle would interrupt the job, or end its kernel.
        kernels = await gateway.kernels([str(record.kernel)]) if gateway else {}
        kernel = kernels.get(str(record.kernel))
        if kernel:
            self.mark_used()
        record.job = kernel.job if kernel else None
        return record.job is not None

    # Checkpoints

    async def take_checkpoint(self, name: str, history_entry: int) -> None:
        """`history_entry` is the newest one, which a restore of the files would go back to."""
        await self.change_checkpoints("checkpoint", name)
        self.record.checkpoint_entries[name] = history_entry

    async def change_checkpoints(self, action: Action, name: str) -> None:
        """Take, delete or restore one. Raises `Conflict` with the gateway's reason."""
        assert self.kernel
        await self.kernel.act(action, name)
        self._note_checkpoints(self.kernel.model.checkpoints)
        if action == "restore":
            self._change_env(self.record.checkpoint_envs.get(name, self.record.env))
            self._note_replacement()
            self.record.deaths = 0
            self.clear_notices()
            self.transcribe({"note": f"The variables were restored to checkpoint {name}."})

    async def refresh_checkpoints(self) -> list[str]:
        """Their names. One can be killed, as for memory, without a word to this process."""
        if self.kernel and self.record.checkpoints:
            self._note_checkpoints((await self.kernel.gateway.kernel(self.kernel.id)).checkpoints)
        return self.record.checkpoints

    async def become_fork(self, kernel: Kernel, origin: Record) -> None:
        """Take over a kernel that was forked from that of `origin`."""
        await self.close()
        record = self.record
        record.env, record.calls = origin.env, origin.calls
        record.idle_timeout = self._settings.idle_timeout
        self._transcript(origin).copy_to(self._transcript(record))
        options = self._options(Position(origin.calls))
        self._adopt(await self._setup.enter_fork(kernel, record, options))

    # Ending

    async def end(self, cause: Cause | None = None) -> None:
        """End the kernel. Without a cause, it is what the caller asked for."""
        record, kernel, self.kernel = self.record, self.kernel, None
        if not record.kernel:
            return
        await self._setup.end(record, kernel)
        self._become(SessionState.NO_KERNEL)
        record.kernel = record.job = None
        self._note_checkpoints([])
        self.note_collected("", {}, {})
        if cause:
            self.add_notice(losses.variables_lost(cause), "lost")

    async def close(self) -> None:
        """End the kernel, and forget that there was one. An unnamed session's job outlives it."""
        if self.record.job and not self.record.is_named:
            await self._setup.abandon(self.record)
            self.record.kernel = None
            self._become(SessionState.NO_KERNEL)
        await self.end()
        self._transcript(self.record).delete()
        self.record = Record(name=self.record.name, cwd=self.record.cwd)

    def disconnect(self) -> None:
        """Leave the kernel running, for whichever process next calls the session."""
        if self.kernel:
            self.kernel.connection.close()
        self.kernel = None
        if self.state is SessionState.IDLE:
            self._become(SessionState.DETACHED)

    # Changes of state

    def _become(self, state: SessionState) -> None:
        is_newly_connected = state is SessionState.IDLE and self.state is not SessionState.RUNNING
        self.state = self.state.to(state)
        self.record.running = state in (SessionState.RUNNING, SessionState.CUT_OFF)
        if is_newly_connected:
            self.record.turn = secrets.token_hex(4)

    def _observe(self) -> None:
        """Take in what an idle connection has heard."""
        if self.state is not SessionState.IDLE or not self.kernel:
            return
        if self.kernel.connection.death:
            self._become(SessionState.DEAD)
        elif self.kernel.connection.is_closed or self.kernel.gateway is not self._backend.gateway:
            self._become(SessionState.DETACHED)

    def _adopt(self, ready: Ready) -> Kernel:
        record, self.kernel = self.record, ready.kernel
        record.kernel, record.gateway = ready.kernel.id, self._backend.key
        record.sender = ready.sender
        self._note_replacement()
        self._become(SessionState.IDLE)
        for notice in ready.notices:
            self.add_notice(notice)
        return ready.kernel

    async def _stop_lost_cell(self) -> None:
        """The connection broke, or was given up, while the cell ran."""
        self._become(SessionState.CUT_OFF)
        is_silent = self.kernel and self.kernel.gateway.api.is_silent
        if is_silent and not await self._backend.can_stop_code():
            self.add_notice(losses.GATEWAY_SILENT)
            return
        try:
            if await self._reattach():
                self.add_notice(losses.CONNECTION_LOST)
        except GatewayError as error:
            await self.end(losses.gateway_lost(str(error)))

    async def _reattach(self) -> bool:
        """Connect, and stop any cell that is running. True if the variables are still there."""
        record = self.record
        if self.kernel:
            self.kernel.connection.close()
        if record.gateway != self._backend.key:
            self.kernel = None
            await self.end(losses.OTHER_GATEWAY)
            return False
        kernel = self.kernel = await self._setup.attach(str(record.kernel))
        if not kernel:
            was_idle = record.is_expired and self.state is SessionState.DETACHED
            await self.end(losses.idle(record.idle_timeout) if was_idle else losses.GATEWAY_GONE)
            return False
        was_cut_off = self.state is SessionState.CUT_OFF
        may_be_busy = was_cut_off or kernel.model.execution_state == "busy"
        is_exact = kernel.gateway.can(Capability.EXACT_STATE)
        if kernel.connection.is_usable and (may_be_busy or not is_exact):
            probe = await kernel.wait_until_idle(interrupt=may_be_busy)
            if probe.killed:
                await self._recover(losses.KILLED_AFTER_CUT_OFF, was_cut_off, counts=False)
                return False
            if probe.disconnected:
                await self.end(losses.GATEWAY_GONE)
                return False
            if not is_exact and probe.sender != record.sender:
                kernel.connection.death = UNEXPLAINED  # The gateway has restarted it.
        if kernel.connection.death:
            when = "in mid-cell" if was_cut_off else "between calls"
            await self._recover(losses.died(when, kernel.connection.death), was_cut_off)
            return False
        self._become(SessionState.IDLE)
        return True

    async def _recover_between_calls(self) -> None:
        death = self.kernel.connection.death if self.kernel else None
        await self._recover(losses.died("between calls", death or UNEXPLAINED), in_mid_cell=False)

    async def _recover(self, cause: Cause, in_mid_cell: bool, *, counts: bool = True) -> None:
        """The kernel's process is gone. Go back to its rescue copy, or else say what is lost."""
        self._become(SessionState.DEAD)
        record, kernel, no_rescue = self.record, self.kernel, None
        if kernel and kernel.gateway.can(Capability.CHECKPOINTS) and not self.is_one_off:
            try:
                await kernel.act("restore")
            except Conflict as refusal:
                no_rescue = str(refusal) if self._settings.rescue else "the `rescue` setting is off"
            except GatewayError:
                pass
            else:
                notice = losses.variables_restored(
                    cause, record, kernel.model.position, in_mid_cell, kernel.model.rescue_obstacle
                )
                self.add_notice(notice, "restored")
                self._note_replacement()
                self._become(SessionState.IDLE)
                self.save()  # Were this process killed now, the kernel would pass for unharmed.
                return
        if counts:
            record.deaths += 1
        if kernel and record.checkpoints:
            with suppress(GatewayError, Conflict):
                self._adopt(await self._setup.restart(kernel, record))
                self._note_checkpoints(kernel.model.checkpoints)
        if self.state is SessionState.DEAD:
            await self.end()
        self.add_notice(losses.variables_lost(cause, no_rescue, record.checkpoints), "lost")
        self.save()

    def _note_replacement(self) -> None:
        """The variables have been put back or reset, maybe before a call has run anything."""
        record = self.record
        has_yet_to_run = bool(record.recent_calls) and not record.recent_calls[-1].cells
        record.replaced_after = record.calls - 1 if has_yet_to_run else record.calls

    def _transcript(self, record: Record) -> Transcript:
        return Transcript(self._settings.home, record.transcript)

    def _uncount_cell(self) -> None:
        call = self.record.recent_calls[-1]
        self.record.recent_calls[-1] = call._replace(cells=call.cells - 1)

    def _options(self, position: Position) -> ExecutionOptions:
        options = options_for(self.record)
        options.position = position
        options.rescue = self._settings.rescue and not self.is_one_off
        return options

    def _change_env(self, env: dict[str, str]) -> None:
        record = self.record
        if env != record.env:
            envs = dict.fromkeys(record.checkpoints, record.env) | record.checkpoint_envs
            record.env, record.checkpoint_envs = env, envs

    def _note_checkpoints(self, names: list[str]) -> None:
        record = self.record
        record.checkpoints = names
        record.checkpoint_envs = {
            name: env for name, env in record.checkpoint_envs.items() if name in names
        }
        record.checkpoint_entries = {
            name: entry for name, entry in record.checkpoint_entries.items() if name in names
        }
