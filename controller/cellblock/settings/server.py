"""What only `cellblock serve` reads."""

from typing import Annotated

from cellblock.settings.values import Group, Listed


class ServerSettings(Group):
    server_hosts: Annotated[list[str], Listed] = []
