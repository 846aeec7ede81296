"""How a session stands with its kernel, and the changes that are possible. There is no I/O."""

from enum import Enum, auto


class SessionState(Enum):
    """As this process knows it. `Session` is the only writer."""

    NO_KERNEL = auto()  # It has not started, or has ended. The next call starts a kernel.
    IDLE = auto()  # Connected, and ready for a cell.
    RUNNING = auto()  # Connected, with a cell under way.
    DETACHED = auto()  # It has a kernel, which this process has to connect to and check.
    CUT_OFF = auto()  # As DETACHED, and a cell may still be running with nobody to read it.
    DEAD = auto()  # The kernel's process has died, and has yet to be rescued or given up.

    def to(self, following: "SessionState") -> "SessionState":
        """The next state, which is checked to be a possible one."""
        assert following in _TRANSITIONS[self] | {self, SessionState.NO_KERNEL}, (self, following)
        return following


# Any state can also become NO_KERNEL.
_TRANSITIONS = {
    # A kernel is started here, or another process turns out to have started one.
    SessionState.NO_KERNEL: {SessionState.IDLE, SessionState.DETACHED, SessionState.CUT_OFF},
    # A cell is sent, the connection is found closed, or the kernel is found dead.
    SessionState.IDLE: {SessionState.RUNNING, SessionState.DETACHED, SessionState.DEAD},
    SessionState.RUNNING: {SessionState.IDLE, SessionState.CUT_OFF, SessionState.DEAD},
    SessionState.DETACHED: {SessionState.IDLE, SessionState.CUT_OFF, SessionState.DEAD},
    SessionState.CUT_OFF: {SessionState.IDLE, SessionState.DEAD},
    SessionState.DEAD: {SessionState.IDLE},
}
