"""Finding or starting the gateway."""

from cellblock.backends.backend import Backend
from cellblock.backends.external import ExternalBackend
from cellblock.backends.sharing import SharedBackend, provisioner_for
from cellblock.settings import Settings
from cellblock.workspace import Workspace

__all__ = ["Backend", "backend_for"]


def backend_for(settings: Settings, workspace: Workspace) -> Backend:
    """The one that the `backend` setting names. Making it starts nothing."""
    if settings.backend == "external":
        return ExternalBackend(settings, workspace)
    if settings.backend == "local":
        from cellblock.backends.local.backend import LocalBackend

        return LocalBackend(settings, workspace)
    return SharedBackend(provisioner_for("docker", settings, workspace))
