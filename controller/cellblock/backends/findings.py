"""What happened at the sandbox's borders during a call."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from cellblock.audit import AuditLog
from cellblock.backends.backend import Backend

MAX_REFUSAL_BYTES = 1 << 20


def findings(backend: Backend, audit: AuditLog, session: str) -> list[str]:
    """Audit each, and return the notices. They hold names that sandboxed code chose."""
    notices = []
    if paths := backend.guard.appeared():
        audit.note("unprotected", session=session, paths=paths)
        notices.append(
            f"New in the workspace, and of a kind that the host may run or trust: {_few(paths)}. "
            "It is not protected until the gateway next starts."
        )
    gateway = backend.gateway if backend.settings.allow_hosts else None
    if gateway and (hosts := _take_refusals(gateway.outbox.parent / "refusals" / "hosts")):
        audit.note("network_refusal", session=session, hosts=hosts)
        notices.append(
            f"The sandbox was refused a connection to {_few(hosts)}. It reaches only "
            f"{_few(backend.settings.allow_hosts)} (the `allow_hosts` setting), and a name with a "
            "private address only if that address is listed too."
        )
    return notices


def _take_refusals(path: Path) -> list[str]:
    """Read and empty the proxy's list. If it is locked, it is left for the next call."""
    flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), open(os.open(path, flags), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if listed := file.read(MAX_REFUSAL_BYTES):
            file.truncate(0)
        return list(dict.fromkeys(listed.decode(errors="replace").split()))
    return []


def _few(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
