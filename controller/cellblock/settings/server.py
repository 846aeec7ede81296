"""What only `cellblock serve` reads."""

from typing import Annotated

from cellblock.settings.values import Group, Listed


class ServerSettings(Group):
    """The host names under which the server may be addressed."""

    server_hosts: Annotated[list[str], Listed] = []
