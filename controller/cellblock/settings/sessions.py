"""How calls run, and how many sessions live for how long."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from cellblock.settings.values import Group

MAX_TIMEOUT = 600


class SessionSettings(Group):
    """Every time is in seconds. The limit on sessions is for each controller."""

    kernel_mode: Literal["session", "per-call"] = "session"
    tool_mode: Literal["both", "ipy-only", "bash-only"] = "both"
    timeout: PositiveFloat = 30
    interrupt_grace: PositiveFloat = 2
    start_timeout: PositiveFloat = 60
    queue_timeout: PositiveFloat = 600
    max_sessions: PositiveInt = 4
    idle_timeout: PositiveFloat = 300
    sweep_interval: PositiveFloat = 30
    heartbeat_interval: PositiveFloat = 5
    rescue: bool = True
    max_checkpoints: NonNegativeInt = 8
    max_jobs: PositiveInt = 16
    max_job_seconds: PositiveFloat = 86400

    def timeout_for(self, asked: float | None) -> float:
        """The seconds that a call gets, when it asked for `asked` or for nothing."""
        return min(max(self.timeout if asked is None else asked, 1), MAX_TIMEOUT)
