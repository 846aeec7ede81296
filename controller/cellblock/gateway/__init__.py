"""Finding or starting the gateway."""

from cellblock.gateway.backend import Backend
from cellblock.settings import Settings
from cellblock.workspace import Workspace

__all__ = ["Backend", "backend_for"]


def backend_for(settings: Settings, workspace: Workspace) -> Backend:
    if settings.backend == "external":
        from cellblock.gateway.external import ExternalBackend

        return ExternalBackend(settings, workspace)
    if settings.backend == "local":
        from cellblock.gateway.local import LocalBackend

        return LocalBackend(settings, workspace)
    from cellblock.gateway.container import DockerBackend

    return DockerBackend(settings, workspace)
