"""Finding or starting the gateway."""

from cellblock.backends.backend import Backend
from cellblock.settings import Settings
from cellblock.workspace import Workspace

__all__ = ["Backend", "backend_for"]


def backend_for(settings: Settings, workspace: Workspace) -> Backend:
    if settings.backend == "external":
        from cellblock.backends.external import ExternalBackend

        return ExternalBackend(settings, workspace)
    if settings.backend == "local":
        from cellblock.backends.local.backend import LocalBackend

        return LocalBackend(settings, workspace)
    from cellblock.backends.docker.container import DockerBackend

    return DockerBackend(settings, workspace)
