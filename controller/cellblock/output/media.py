"""The parts of a call's displays that are not text. Those that a result cannot hold are stored."""

import base64
import io
import mimetypes
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import to_json

from cellblock.artifacts.drafts import Draft
from cellblock.artifacts.store import Store
from cellblock.errors import CellblockError
from cellblock.models.artifacts import Artifact
from cellblock.models.calls import Display, Image
from cellblock.models.notices import Notice
from cellblock.output.mime import STATUS_EVENT, encoded_images, unshown

MAX_COUNTS = {"image": 20, "json_output": 100, "status_event": 200}
MAX_ARTIFACTS = 5000
MAX_TYPES_NAMED = 5


class Origin(NamedTuple):
    """What `clear_output` and `update_display_data` know a display by."""

    cell: int
    display_id: str | None

    def is_among(self, cell: int | None, display_id: str | None) -> bool:
        """Whether it is in that cell, or has that id."""
        return self.cell == cell or (display_id is not None and self.display_id == display_id)


class Item(NamedTuple):
    """A part that is in the result. `kind` is the field of `display` that holds it."""

    kind: str
    display: Display
    origin: Origin
    size: int


class Media:
    """Keeps images, JSON and status events up to `limit` bytes, and stores all else.

    It `is_full` once it has stored `artifact_limit` bytes, and the cell should then be stopped.
    """

    def __init__(self, store: Store, limit: int, artifact_limit: int) -> None:
        self.is_full = False
        self._store, self._limit, self._room_in_store = store, limit, artifact_limit
        self._items: list[Item] = []
        self._excess: list[Artifact] = []  # What a result could hold, but had no room for.
        self._excess_json: Draft | None = None  # Values, one a line.
        self._unshown: list[tuple[Origin, Artifact]] = []
        self._failure: str | None = None
        self._has_non_finite = False

    @property
    def artifacts(self) -> list[Artifact]:
        """All that was stored."""
        return self._excess + [artifact for _, artifact in self._unshown]

    def values(self, kind: str) -> list[Any]:
        """The parts of one kind that are in the result."""
        return [getattr(item.display, kind) for item in self._items if item.kind == kind]

    def add(self, origin: Origin, data: dict[str, Any]) -> Iterator[Display | str]:
        """Yields each part that is kept, and for each that is not, a line on where it went."""
        try:
            parts, rest = list(_parts(data)), unshown(data)
        except ValueError:
            yield "[A display was left out: its data is not valid base64]"
            return
        for kind, value, stored in parts:
            room = self._limit - sum(item.size for item in self._items)
            if len(stored) <= room and len(self.values(kind)) < MAX_COUNTS[kind]:
                display = Display(cell=origin.cell, **{kind: value})
                self._items.append(Item(kind, display, origin, len(stored)))
                self._has_non_finite |= kind != "image" and _has_non_finite(value, stored)
                yield display
            elif kind == "image":
                if artifact := self._save("image", value.mime, stored):
                    self._excess.append(artifact)
                    yield f"[Image saved in artifact://{artifact.id}]"
            elif (draft := self._save_json(stored)) and kind == "json_output":
                yield f"[JSON saved in artifact://{draft.id}]"
        if rest and (artifact := self._save("display", rest.mime, rest.data)):
            self._unshown.append((origin, artifact))
            yield f"[{rest.mime} display saved in artifact://{artifact.id}]"

    def forget(self, *, cell: int | None = None, display_id: str | None = None) -> None:
        """Drop the displays of a cell that is cleared, or those that an update replaces."""
        self._items = [
            item
            for item in self._items
            # Status events tell what happened, and are not on display.
            if item.kind == "status_event" or not item.origin.is_among(cell, display_id)
        ]
        remaining = []
        for origin, artifact in self._unshown:
            if not origin.is_among(cell, display_id):
                remaining.append((origin, artifact))
                continue
            self._room_in_store += artifact.size
            with suppress(CellblockError):  # It may have been pruned.
                self._store.delete(artifact.id)
        self._unshown = remaining

    def finish(self) -> list[Notice]:
        """Complete `artifacts`, and say what is not in the result as it was displayed."""
        try:
            if self._excess_json:
                self._excess.insert(0, self._excess_json.commit())
                self._excess_json = None
        except OSError as error:
            self._failure = error.strerror
            self.discard()
        return list(self._notices())

    def discard(self) -> None:
        """Let go of whatever `finish` has not stored."""
        if self._excess_json:
            self._excess_json.discard()
        self._excess_json = None

    def _notices(self) -> Iterator[Notice]:
        if self._failure:
            text = f"Some displays were not saved: {self._failure}."
            yield Notice("media_not_saved", text, failure=self._failure)
        elif self._excess:
            count, first = len(self._excess), self._excess[0].id
            text = (
                "Not all images, JSON and status events fit in this result. The rest are in "
                f"{count} artifacts, from artifact://{first} on."
            )
            yield Notice("media_stored", text, count=count, first=first)
        if self._unshown:
            types = sorted({artifact.mime for _, artifact in self._unshown})[:MAX_TYPES_NAMED]
            text = (
                f"A result cannot show {', '.join(types)}, so that was stored. To see a chart, "
                "draw it with matplotlib, or display it as a PNG."
            )
            yield Notice("display_stored", text, types=types)
        if self._has_non_finite:
            text = "JSON has no NaN or Infinity. Where this result is sent as JSON, they are null."
            yield Notice("json_not_finite", text)

    def _has_room_for(self, data: bytes) -> bool:
        self._room_in_store -= len(data)
        count = len(self._excess) + len(self._unshown)
        self.is_full |= self._room_in_store < 0 or count >= MAX_ARTIFACTS
        return not (self.is_full or self._failure)

    def _save(self, stem: str, mime: str, data: bytes) -> Artifact | None:
        if not self._has_room_for(data):
            return None
        suffix = ".json" if mime.endswith("json") else mimetypes.guess_extension(mime)
        name = f"{stem}-{len(self._excess) + len(self._unshown) + 1}{suffix or ''}"
        try:
            return self._store.add(name, mime, io.BytesIO(data), len(data))
        except OSError as error:
            self._failure = error.strerror
            return None

    def _save_json(self, value: bytes) -> Draft | None:
        if not self._has_room_for(value):
            return None
        try:
            if not self._excess_json:
                self._excess_json = self._store.draft("outputs.jsonl", "application/jsonl")
            self._excess_json.write(value + b"\n")
            return self._excess_json
        except OSError as error:
            self._failure = error.strerror
            return None


def _parts(data: dict[str, Any]) -> Iterator[tuple[str, Any, bytes]]:
    """The kind, the value and the stored form of each. Raises ValueError on bad base64."""
    if isinstance(event := data.get(STATUS_EVENT), dict):
        yield "status_event", event, to_json(event)
    if "application/json" in data:
        yield "json_output", data["application/json"], to_json(data["application/json"])
    for mime, encoded in encoded_images(data):
        image = Image(mime=mime, data=base64.b64decode(encoded))
        yield "image", image, image.data


def _has_non_finite(value: Any, as_json: bytes) -> bool:
    may_have = b"NaN" in as_json or b"Infinity" in as_json
    return may_have and to_json(value, inf_nan_mode="null") != as_json
