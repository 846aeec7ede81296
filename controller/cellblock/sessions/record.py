"""What is known of a session between calls. docs/sessions.md describes it as a stored format."""

import hashlib
import os
import re
import secrets
import time
from typing import NamedTuple

from pydantic import Field

from cellblock.models.calls import State
from cellblock.models.notices import WithNotices

FORMAT = 1
BEGINNING_CHARS = 60
# A session without a kernel is remembered this long, so that its next call hears why.
REMEMBERED_SECONDS = 30 * 86400


class RecentCall(NamedTuple):
    """One of a session's last few calls, so that a rescue can say which it undid."""

    number: int
    cells: int  # How many of them have been sent.
    beginning: str  # Of its code, so that a notice can remind the caller of it.


class CollectedFile(NamedTuple):
    """A file in $ARTIFACTS, as it was when it was stored."""

    size: int
    changed: int


class Record(WithNotices):
    """Only `Session` writes one. Its `state` and `notices` wait for the session's next result."""

    format: int = FORMAT
    name: str
    cwd: str
    env: dict[str, str] = {}
    started: float = Field(default_factory=time.time)
    last_used: float = Field(default_factory=time.time)
    idle_timeout: float = 0  # That of the controller which used it last.
    turn: str = ""  # Changes whenever a process has used the kernel.

    calls: int = 0
    recent_calls: list[RecentCall] = []
    # The number of calls when the variables were last put back or reset. No later rescue undoes
    # those calls again, though its copy may be older than they are.
    replaced_after: int = 0

    gateway: str = ""
    kernel: str | None = None
    sender: str | None = None  # How a stock kernel signs; it changes when the kernel is restarted.
    running: bool = False
    job: str | None = None  # One that was running cells in the kernel, when last we looked.
    deaths: int = 0  # Since a cell last completed.
    checkpoints: list[str] = []  # As the gateway last listed them.
    checkpoint_envs: dict[str, dict[str, str]] = {}  # Of those taken under another `env`.
    checkpoint_entries: dict[str, int] = {}  # The history's newest entry when each was taken.

    outbox: str = Field(default_factory=lambda: secrets.token_hex(8))
    outbox_stamp: str = ""
    collected: dict[str, CollectedFile] = {}
    collected_ids: dict[str, str] = {}  # The artifact that each of those became.

    transcript: str = Field(default_factory=lambda: secrets.token_hex(8))  # Its file's name.

    state: State = "kept"

    @property
    def is_named(self) -> bool:
        """Whether it is stored in a file, and so outlives this process."""
        return is_named(self.name)

    @property
    def is_a_notebook_s(self) -> bool:
        """Whether its name is one that `notebook_session` gives."""
        return bool(re.fullmatch(r"notebook-.*-[0-9a-f]{8}", self.name))

    @property
    def is_expired(self) -> bool:
        """Whether its idle timeout has passed since a call last ended, even if one now runs."""
        return time.time() > self.last_used + self.idle_timeout

    @property
    def is_forgotten(self) -> bool:
        """Whether it has been unused for so long that the record itself is due to go."""
        return time.time() > self.last_used + max(REMEMBERED_SECONDS, self.idle_timeout)

    @property
    def is_blank(self) -> bool:
        """Whether there is nothing to remember: no kernel, no call and no notice."""
        return not (self.kernel or self.calls or self.notices)


def notebook_session(path: str) -> str:
    """The name of a notebook's own session, from its path in the workspace."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", os.path.basename(path).removesuffix(".ipynb"))
    return f"notebook-{stem[:30]}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def beginning_of(code: str) -> str:
    """Enough of it, on one line, to know it by."""
    beginning = " ".join(code[: 4 * BEGINNING_CHARS].split())
    return beginning[:BEGINNING_CHARS] + "..." if len(beginning) > BEGINNING_CHARS else beginning


def is_named(session: str) -> bool:
    """An unnamed session has no file, and ends with its controller."""
    return not session.startswith("~")
