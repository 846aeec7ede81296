"""What happened at the sandbox's borders during a call."""

from cellblock.audit import AuditLog
from cellblock.backends.backend import Backend


def findings(backend: Backend, audit: AuditLog, session: str) -> list[str]:
    """Audit each, and return the notices. They hold names that sandboxed code chose."""
    notices = []
    if paths := backend.guard.appeared():
        audit.note("unprotected", session=session, paths=paths)
        notices.append(
            f"New in the workspace, and of a kind that the host may run or trust: {_few(paths)}. "
            "It is not protected until the gateway next starts."
        )
    return notices


def _few(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if names[10:] else "")
