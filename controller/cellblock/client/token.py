"""The token that the HTTP server asks of its clients."""

from cellblock.errors import StorageError
from cellblock.settings import Settings
from cellblock.storage import private_folder, stored_token

FILE = "token"


def server_token(settings: Settings) -> str:
    """The `token` setting, or else one that is made once and kept under `CELLBLOCK_HOME`."""
    try:
        return settings.token or stored_token(private_folder(settings.home) / FILE)
    except OSError as error:
        raise StorageError(
            f"Cannot keep the server's token in {settings.home}: {error.strerror}."
        ) from None
