"""What a controller is made of."""

from functools import cached_property
from typing import TYPE_CHECKING

from cellblock import audit
from cellblock.artifacts.store import Store
from cellblock.backends import Backend, backend_for
from cellblock.errors import Refused, StorageError
from cellblock.jobs.record import JobStore
from cellblock.models.base import Request
from cellblock.runs.service import Runs
from cellblock.sessions.checkpoints import Checkpoints
from cellblock.sessions.service import Sessions
from cellblock.settings import Settings
from cellblock.storage import private_folder
from cellblock.workspace import Workspace
from cellblock.workspace.changes import Changes

if TYPE_CHECKING:
    from cellblock.jobs.commands import Commands
    from cellblock.jobs.outside import OutsideFiles
    from cellblock.jobs.service import Jobs
    from cellblock.jobs.start import Starter
    from cellblock.notebook.editor import NotebookEditor


class Parts:
    """What every operation's function is handed.

    Most parts are made, and some imported, on first use. So editing a notebook starts no backend,
    and a command pays only for what it touches. Raises `StorageError` if the home is unusable.
    """

    def __init__(self, settings: Settings, *, keeps_spare: bool) -> None:
        self.settings = settings
        self.workspace = Workspace(settings)
        self.audit = audit.AuditLog(settings.home, settings.backend, settings.workspace)
        self.store = Store(settings)
        self._job_store = JobStore(settings)
        self._keeps_spare = keeps_spare
        try:
            if private_folder(settings.home).stat().st_mode & 0o077:
                settings.home.chmod(0o700)
        except OSError as error:
            raise StorageError(
                f"Cannot use {settings.home} as CELLBLOCK_HOME: {error.strerror}."
            ) from None

    @cached_property
    def backend(self) -> Backend:
        """The way to the gateway, of the kind that the settings name."""
        return backend_for(self.settings, self.workspace)

    @cached_property
    def sessions(self) -> Sessions:
        """The pool of sessions. Its heartbeat and its sweep start with it."""
        return Sessions(self.backend, keeps_spare=self._keeps_spare)

    @cached_property
    def runs(self) -> Runs:
        """What takes a call or a notebook from its request to its result."""
        self.follow_jobs()
        return Runs(self.backend, self.sessions.pool, self.store, self.audit)

    @cached_property
    def commands(self) -> "Commands":
        """What runs a process in the sandbox, for `exec` and for jobs."""
        from cellblock.jobs.commands import Commands

        self.follow_jobs()
        return Commands(self.backend, self.audit)

    @cached_property
    def outside(self) -> "OutsideFiles":
        """The sandbox's files that are not in the workspace."""
        from cellblock.jobs.outside import OutsideFiles

        return OutsideFiles(self.commands, self.backend.sync)

    @cached_property
    def jobs(self) -> "Jobs":
        """The jobs that have been started, by this process or any other."""
        from cellblock.jobs.service import Jobs

        return Jobs(self._job_store, self.store, self.backend, self.audit)

    @cached_property
    def starter(self) -> "Starter":
        """What starts a job of any kind."""
        from cellblock.jobs.start import Starter

        return Starter(self._job_store, self.commands, self.runs, self.backend, self.audit)

    @cached_property
    def checkpoints(self) -> Checkpoints:
        """What takes, restores and deletes a session's checkpoints, and forks it."""
        return Checkpoints(self.sessions, self.backend, self.audit)

    @cached_property
    def changes(self) -> Changes:
        """The history and the held changes, as their owner works on them."""
        return Changes(self.workspace)

    @cached_property
    def editor(self) -> "NotebookEditor":
        """It reads and changes notebooks on the host, and needs no kernel."""
        from cellblock.notebook.editor import NotebookEditor

        return NotebookEditor(self.workspace, self.settings)

    def follow_jobs(self) -> None:
        """Take up the jobs that earlier controllers started, so that their files keep arriving."""
        for job_id in self._job_store.unfinished():
            self.jobs.follow(job_id)

    def require_tool(self, tool: str, excluded_by: str) -> None:
        """Raises `Refused` if `tool_mode` is the one that `tool` is `excluded_by`."""
        if self.settings.tool_mode == excluded_by:
            raise Refused(f"{tool} is not offered here: tool_mode is {excluded_by}.")

    def settings_for(self, request: Request) -> Settings:
        """The settings, with the bounds on output that this request lowers."""
        lowered = {}
        for name in ("max_output_bytes", "max_media_bytes"):
            asked = getattr(request, name, None)
            if asked is not None and asked < getattr(self.settings, name):
                lowered[name] = asked
        return self.settings.model_copy(update=lowered) if lowered else self.settings

    async def close(self) -> None:
        """Close the parts that were made, each before those that it uses."""
        if "jobs" in vars(self):
            await self.jobs.close()
        if "runs" in vars(self):
            self.runs.interrupt_without_session()
        if "sessions" in vars(self):
            await self.sessions.close()
        if "backend" in vars(self):
            await self.backend.close()
        self.workspace.close()
