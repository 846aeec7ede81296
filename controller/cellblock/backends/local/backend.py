"""The `local` backend. It is no sandbox."""

from typing_extensions import override

from cellblock.backends.local.provisioner import LocalProvisioner
from cellblock.backends.sharing import SharedBackend
from cellblock.settings import Settings
from cellblock.workspace import Workspace


class LocalBackend(SharedBackend):
    """A shared gateway whose sessions each run on the host's Python nearest to their cwd."""

    def __init__(self, settings: Settings, workspace: Workspace) -> None:
        self._local = LocalProvisioner(settings, workspace)
        self._interpreters = self._local.interpreters
        super().__init__(self._local)

    @override
    def environment(self, cwd: str = ".") -> dict[str, str]:
        return self._interpreters.environment(cwd)

    @override
    async def preflight(self) -> None:
        if not await self.health():
            await self._local.check_imports()

    @override
    async def kernel_name(self, cwd: str) -> str | None:
        interpreter = self._interpreters.of(cwd)
        if not interpreter or interpreter == self._interpreters.gateways:
            return None
        await self._interpreters.require_imports(interpreter, "ipykernel", self.folder)
        return bytes(interpreter).hex()  # A spec's name is folded to lower case.
