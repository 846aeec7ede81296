"""A call's images, JSON values and status events. Those over the bound become artifacts."""

import base64
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import to_json

from cellblock.artifacts.store import Draft, Store
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import Display, Image
from cellblock.output.mime import STATUS_EVENT

MAX_COUNTS = {"image": 20, "json_output": 100, "status_event": 200}
MAX_IMAGE_ARTIFACTS = 5000


class Item(NamedTuple):
    kind: str
    display: Display
    display_id: str | None
    size: int


class Media:
    def __init__(self, store: Store, limit: int, artifact_limit: int) -> None:
        self.artifacts: list[Artifact] = []
        self.failure: str | None = None
        self.is_full = False
        self._store, self._limit, self._room_in_store = store, limit, artifact_limit
        self._items: list[Item] = []
        self._overflow: Draft | None = None  # JSON values, one a line.

    def values(self, kind: str) -> list[Any]:
        return [getattr(item.display, kind) for item in self._items if item.kind == kind]

    def add(
        self, cell: int, data: dict[str, Any], display_id: str | None
    ) -> Iterator[Display | str]:
        """Yields each display that is kept, and for each that is not, a line on where it went."""
        for kind, value, stored in _structured(data):
            room = self._limit - sum(item.size for item in self._items)
            if len(stored) <= room and len(self.values(kind)) < MAX_COUNTS[kind]:
                display = Display(cell=cell, **{kind: value})
                self._items.append(Item(kind, display, display_id, len(stored)))
                yield display
            elif (artifact_id := self._set_aside(value, stored)) and kind != "status_event":
                yield f"[{'Image' if kind == 'image' else 'JSON'} saved in artifact://{artifact_id}]"

    def forget(self, *, cell: int | None = None, display_id: str | None = None) -> None:
        self._items = [
            item
            for item in self._items
            if item.kind == "status_event"  # These tell what happened, and are not on display.
            or not (item.display.cell == cell or (display_id and item.display_id == display_id))
        ]

    def finish(self) -> None:
        try:
            if self._overflow:
                self.artifacts.insert(0, self._overflow.commit())
                self._overflow = None
        except OSError as error:
            self.failure = error.strerror
            self.discard()

    def discard(self) -> None:
        if self._overflow:
            self._overflow.discard()
        self._overflow = None

    def _set_aside(self, value: Any, stored: bytes) -> str | None:
        self._room_in_store -= len(stored)
        self.is_full = self._room_in_store < 0 or len(self.artifacts) >= MAX_IMAGE_ARTIFACTS
        if self.is_full or self.failure:
            return None
        try:
            if isinstance(value, Image):
                name = f"image-{len(self.artifacts) + 1}.{value.mime.removeprefix('image/')}"
                self.artifacts.append(
                    self._store.add(name, value.mime, io.BytesIO(stored), len(stored))
                )
                return self.artifacts[-1].id
            self._overflow = self._overflow or Draft(
                self._store, "outputs.jsonl", "application/jsonl"
            )
            self._overflow.write(stored + b"\n")
            return self._overflow.id
        except OSError as error:
            self.failure = error.strerror
            return None


def _structured(data: dict[str, Any]) -> Iterator[tuple[str, Any, bytes]]:
    """The kind, the value and the stored form of each part. Raises ValueError on bad base64."""
    if isinstance(event := data.get(STATUS_EVENT), dict):
        yield "status_event", event, to_json(event)
    if "application/json" in data:
        yield "json_output", data["application/json"], to_json(data["application/json"])
    for mime in ("image/png", "image/jpeg"):
        if isinstance(encoded := data.get(mime), str):
            image = Image(mime=mime, data=base64.b64decode(encoded))
            yield "image", image, image.data
            break
