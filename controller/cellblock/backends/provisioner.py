"""Starting and stopping one gateway's container or process. `sharing.py` decides when."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Self

from cellblock.backends.backend import gateway_folder, gateway_key
from cellblock.settings import Settings
from cellblock.storage import replace_file
from cellblock.workspace import Workspace

RECORD_NAME = "gateway.json"


@dataclass
class GatewayRecord:
    """Only the recorded gateway accepts the token, so an answer proves who it is."""

    token: str
    url: str = ""
    handle: str = ""  # A container's id, or a process's.
    backend: str = ""
    workspace: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The record in a gateway's folder, or None if it is missing or damaged."""
        try:
            return cls(**json.loads((folder / RECORD_NAME).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        """Replace the record in one step, since others read it without the lock."""
        replace_file(folder / RECORD_NAME, json.dumps(asdict(self)).encode())


class State(Enum):
    """How a gateway's container or process stands, whether or not it answers."""

    RUNNING = auto()
    PAUSED = auto()
    ENDED = auto()


class Provisioner(ABC):
    """Given a `key`, it stands for a gateway that other settings started, and must start none."""

    is_contained: bool  # Whether what it starts must be cellblock's own gateway.

    def __init__(self, settings: Settings, workspace: Workspace, key: str | None = None) -> None:
        self.settings, self.workspace, self._given_key = settings, workspace, key
        self.is_for_other_settings = key is not None

    @cached_property
    def key(self) -> str:
        """The one that was given, or else the `gateway_key` of the settings and `policy`."""
        return self._given_key or gateway_key(self.settings, self.policy())

    @cached_property
    def folder(self) -> Path:
        """Where in CELLBLOCK_HOME this gateway's records are. It is made on first use."""
        return gateway_folder(self.settings.home, self.key)

    @cached_property
    def volume_folder(self) -> Path | None:
        """As `Backend.volume_folder`."""
        return None

    @abstractmethod
    def policy(self) -> object:
        """All that two processes must agree on, beside the workspace, to share a gateway."""

    @abstractmethod
    async def start(self, record: GatewayRecord) -> None:
        """Start a gateway that accepts the record's token, and fill in `url` and `handle`."""

    def address(self, record: GatewayRecord) -> str:
        """The URL at which this process reaches the gateway."""
        return record.url

    @abstractmethod
    async def state(self, record: GatewayRecord) -> State:
        """What the engine or the system says, without asking the gateway itself."""

    @abstractmethod
    async def logs(self, record: GatewayRecord | None) -> str:
        """The end of the log, also just after a start that failed. Raises `NotFound`."""

    @abstractmethod
    async def remove(self) -> bool:
        """End the gateway and whatever an earlier one left. False if there was nothing."""

    def finish_start(self) -> None:  # noqa: B027
        """The gateway has answered, or never will."""

    def close(self) -> None:  # noqa: B027
        """Release what `address` needed."""
