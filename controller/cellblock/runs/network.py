"""Tells a call's result, and the audit log, which connections the proxy refused."""

import logging

from cellblock.audit import AuditLog
from cellblock.backends import Backend
from cellblock.errors import GatewayError
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise

logger = logging.getLogger(__name__)

MAX_NAMED = 10


async def refusal_notices(backend: Backend, audit: AuditLog, session: str | None) -> list[Notice]:
    """For the refusals since any session's last call. Sandboxed code chose the names in them."""
    allowed, gateway = backend.settings.allow_hosts, backend.gateway
    if not allowed or not gateway or gateway.api.is_silent:
        return []
    try:
        hosts = await gateway.take_refused_hosts()
    except GatewayError as error:  # The code has run, and its result must not be lost over this.
        logger.warning("could not ask for the proxy's refusals: %s", error)
        return []
    if not hosts:
        return []
    audit.note("network_refusal", session=session, hosts=hosts)
    named = [sanitise(host) for host in hosts[:MAX_NAMED]]
    text = (
        f"The sandbox was refused a connection to {_listed(named, len(hosts))}. It reaches only "
        f"{_listed(allowed[:MAX_NAMED], len(allowed))} (the `allow_hosts` setting), and a name "
        "with a private address only if that address is listed too."
    )
    return [Notice("network_refused", text, hosts=named)]


def _listed(names: list[str], total: int) -> str:
    more = f" and {total - len(names)} more" if total > len(names) else ""
    return ", ".join(names) + more
