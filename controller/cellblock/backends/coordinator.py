"""Lets every process with one workspace and policy share one gateway."""

import asyncio
import json
import os
import secrets
from abc import abstractmethod
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from cellblock.backends.backend import Backend
from cellblock.errors import GatewayError
from cellblock.gateway.api import OutOfDescriptors
from cellblock.gateway.gateway import Gateway, VersionMismatch
from cellblock.storage import locked, replace_file


@dataclass
class Record:
    """gateway.json. Only the recorded gateway knows the token, so an answer proves who it is."""

    token: str
    url: str = ""
    handle: str = ""  # A container's id, or a process's.


class SharedBackend(Backend):
    @abstractmethod
    async def _launch(self, record: Record) -> None:
        """Start a gateway that accepts the record's token, and fill in the rest of the record."""

    @abstractmethod
    async def _last_words(self, record: Record) -> str | None:
        """The end of the log of a gateway that has ended, or None while it runs."""

    @abstractmethod
    async def _remove(self, record: Record | None) -> bool:
        """End the gateway and whatever an earlier one left. False if there was nothing."""

    async def _address(self, record: Record) -> str:
        return record.url

    async def _is_fit(self, gateway: Gateway) -> bool:
        return True

    @property
    def record_file(self) -> Path:
        return self.folder / "gateway.json"

    def record(self) -> Record | None:
        try:
            return Record(**json.loads(self.record_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    async def health(self) -> Gateway | None:
        record = self.record()
        return await self._answering(record) if record else None

    async def shutdown(self) -> bool:
        async with locked(self.folder / "gateway.lock"):
            return await self._clean_up()

    async def _provide(self) -> Gateway:
        doubted = self.record()
        if (gateway := await self.health()) and await self._is_fit(gateway):
            return gateway
        async with locked(self.folder / "gateway.lock"):
            # Whoever held the lock before us may have started one.
            if self.record() != doubted and (gateway := await self.health()):
                return gateway
            await self._clean_up()
            record = Record(secrets.token_hex(32))
            try:
                await self._launch(record)
                gateway = await self._started(record)
            except GatewayError:
                await self._remove(record)
                raise
            replace_file(self.record_file, json.dumps(asdict(record)).encode())
            return gateway

    async def _answering(self, record: Record) -> Gateway | None:
        try:
            return await self._greet(
                await self._address(record), record.token, self.folder / "outbox"
            )
        except (OutOfDescriptors, VersionMismatch):
            raise  # Starting another would not help, and others may be using this one.
        except GatewayError:
            return None

    async def _started(self, record: Record) -> Gateway:
        clock = asyncio.get_running_loop().time
        deadline, next_look = clock() + self.settings.start_timeout, clock() + 1
        while not (gateway := await self._answering(record)):
            if clock() > next_look:
                if (log := await self._last_words(record)) is not None:
                    raise GatewayError(f"The gateway ended as it started. Its last words:\n{log}")
                next_look = clock() + 0.25
            if clock() > deadline:
                raise GatewayError(
                    f"The gateway did not answer within {self.settings.start_timeout:g} seconds "
                    "(the `start_timeout` setting)."
                )
            await asyncio.sleep(0.01)
        if not await self._is_fit(gateway):
            raise GatewayError("The workspace changed while its gateway was starting. Try again.")
        return gateway

    async def _clean_up(self) -> bool:
        self.doubt()
        was_running = await self._remove(self.record())
        with suppress(FileNotFoundError):
            os.unlink(self.record_file)
        return was_running
