"""A notebook as bounded text and images. Sandboxed code may have written it, in any shape."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from cellblock.artifacts.formats import image_mime
from cellblock.models.calls import Image
from cellblock.models.notebooks import Bounded, NotebookCell, NotebookView
from cellblock.models.notices import Notice
from cellblock.notebook.document import Notebook, id_of, is_stale, joined
from cellblock.output.mime import display_text, encoded_images, unshown
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings

OUTLINE_CHARS = 100
FRAME_BYTES = 400  # Set aside for a cell's headings and for the notices.
MAX_IMAGES = 20


@dataclass
class Room:
    """What still fits in an answer."""

    text_bytes: int
    image_bytes: int
    images: int = MAX_IMAGES

    @classmethod
    def of(cls, settings: Settings, request: Bounded | None = None) -> Self:
        """All the room that the settings give, or less if the request asks for less."""
        room = cls(settings.max_output_bytes, settings.max_media_bytes)
        if request and request.max_output_bytes is not None:
            room.text_bytes = min(room.text_bytes, request.max_output_bytes)
        if request and request.max_media_bytes is not None:
            room.image_bytes = min(room.image_bytes, request.max_media_bytes)
        return room

    def take(self, image: Image) -> bool:
        """Make room for an image. False, with nothing used up, if it does not fit."""
        fits = self.images > 0 and len(image.data) <= self.image_bytes
        if fits:
            self.images -= 1
            self.image_bytes -= len(image.data)
        return fits


class Entry(NamedTuple):
    """One cell of an answer. In `images`, None stands for one that did not fit."""

    cell: NotebookCell
    text: str
    images: list[Image | None]


def view(notebook: Notebook, indexes: range, outline: bool, room: Room) -> NotebookView:
    """As many of these cells as fit. Only a first cell that does not fit is cut."""
    path, total, limit = encodable(notebook.path), len(notebook), room.text_bytes
    language = label(notebook.other_language)
    title = f"{sanitise(path)}: {total} cells, revision {notebook.revision}"
    title += f", in {language}" if language else ""
    room.text_bytes -= len(title.encode()) + FRAME_BYTES
    stored = ((index, notebook.cell(index)) for index in indexes)
    entries = _fitting(stored, outline, room)
    images, notices = _images_of(entries)
    next_index = indexes[len(entries)] if len(entries) < len(indexes) else None
    if next_index is not None:
        also = " and outline=true" if outline else ""
        sentence = f"[More cells follow. Read on with cell_index={next_index}{also}.]"
        fields = {"next_index": next_index, "remaining": len(indexes) - len(entries)}
        notices.append(Notice("more_cells", sentence, **fields, outline=outline))
    text = "\n".join([title, *(entry.text for entry in entries), *notices])
    return NotebookView(
        text=text.encode()[:limit].decode(errors="ignore"),
        path=path,
        revision=notebook.revision,
        total_cells=total,
        cells=[entry.cell for entry in entries],
        images=images,
        next_index=next_index,
        notices=notices,
    )


def outputs_view(
    notebook: Notebook, indexes: list[int], room: Room
) -> tuple[list[str], list[Image], list[Notice]]:
    """The outputs of cells that have just run, without sources. The last ones get room first."""
    room.text_bytes -= FRAME_BYTES
    cells = ((index, notebook.cell(index) | {"source": ""}) for index in reversed(indexes))
    stored = [(index, cell) for index, cell in cells if _outputs(cell)]
    entries = _fitting(stored, False, room)[::-1]
    images, notices = _images_of(entries)
    if len(entries) < len(stored):
        first = entries[0].cell.index
        sentence = f"The outputs before cell {first} do not fit here. Read the notebook for them."
        notices.append(Notice("outputs_left_out", sentence, before_index=first))
    blocks = [f"--- {_heading(entry.cell)}\n{entry.cell.output}" for entry in entries]
    return blocks, images, notices


def labels(cell: dict[str, Any]) -> tuple[str, str | None]:
    """A cell's type and id."""
    return label(cell.get("cell_type")) or "unknown", label(id_of(cell))


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def shortened(text: str, room: int) -> str:
    """At most `room` bytes. Both ends are kept: a traceback's point is in its last line."""
    data = text.encode()
    if len(data) <= room:
        return text
    keep = max(room - 40, 0) // 2
    start, end = (part.decode(errors="ignore") for part in (data[:keep], data[len(data) - keep :]))
    return f"{start}\n[{len(data) - 2 * keep:,} bytes left out]\n{end}"


def _fitting(cells: Iterable[tuple[int, dict[str, Any]]], outline: bool, room: Room) -> list[Entry]:
    entries: list[Entry] = []
    for index, stored in cells:
        entry = _outlined(stored, index) if outline else _whole(stored, index, room)
        room.text_bytes -= len(entry.text.encode()) + 1
        if entries and (room.text_bytes < 0 or (entry.cell.truncated and not outline)):
            break
        entries.append(entry)
    return entries


def _images_of(entries: list[Entry]) -> tuple[list[Image], list[Notice]]:
    images = [image for entry in entries for image in entry.images if image]
    short = [entry.cell.index for entry in entries if None in entry.images]
    if not short:
        return images, []
    sentence = (
        f"Some images do not fit here, the first in cell {short[0]}. Read that cell alone, or "
        "draw fewer or smaller ones."
    )
    return images, [Notice("images_left_out", sentence, cells=short)]


def label(value: object) -> str | None:
    """A name from the file, as one short and harmless line."""
    return " ".join(sanitise(encodable(value[:200])).split()) if isinstance(value, str) else None


def _outlined(stored: dict[str, Any], index: int) -> Entry:
    source = joined(stored.get("source")).strip()
    start = source[:OUTLINE_CHARS].partition("\n")[0]
    cell = _cell(stored, index, encodable(start.rstrip()), "", truncated=start != source)
    return Entry(cell, _line(cell, stored), [])


def _whole(stored: dict[str, Any], index: int, room: Room) -> Entry:
    texts: list[str] = []
    images: list[Image | None] = []
    for output in (*_attachments(stored), *_outputs(stored)):
        text, pictures = _text_and_images(output)
        if text:
            texts.append(text.removesuffix("\n"))
        for image in pictures:
            images.append(image if room.take(image) else None)
            texts.append("[Image]" if images[-1] else "[Image left out]")
    source = encodable(joined(stored.get("source")))
    # Colours and a progress bar's earlier states go first, so that they take no room.
    output_text = sanitise(encodable("\n".join(texts)))
    # The source comes first, since an edit replaces all of it.
    space = max(room.text_bytes, 0)
    shown_source = shortened(source, space - min(len(output_text), space // 4))
    shown_output = shortened(output_text, space - len(shown_source.encode()))
    truncated = (shown_source, shown_output) != (source, output_text)
    cell = _cell(stored, index, shown_source, shown_output, truncated)
    return Entry(cell, _block(cell), images)


def _cell(
    stored: dict[str, Any], index: int, source: str, output: str, truncated: bool
) -> NotebookCell:
    cell_type, cell_id = labels(stored)
    count = stored.get("execution_count")
    return NotebookCell(
        index=index,
        id=cell_id,
        cell_type=cell_type,
        execution_count=count if type(count) is int and 0 <= count < 2**53 else None,
        source=source,
        output=output,
        truncated=truncated,
        stale=is_stale(stored),
    )


def _outputs(cell: dict[str, Any]) -> list[dict[str, Any]]:
    outputs = cell.get("outputs")
    return [item for item in outputs if isinstance(item, dict)] if isinstance(outputs, list) else []


def _attachments(cell: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The pictures that were pasted into a Markdown cell, in the shape of outputs."""
    if isinstance(attachments := cell.get("attachments"), dict):
        yield from ({"data": bundle} for bundle in attachments.values())


def _text_and_images(output: dict[str, Any]) -> tuple[str, list[Image]]:
    if output.get("output_type") == "error":
        frames = output.get("traceback")
        traceback = "\n".join(map(joined, frames)) if isinstance(frames, list) else ""
        return traceback or f"{joined(output.get('ename'))}: {joined(output.get('evalue'))}", []
    if not isinstance(data := output.get("data"), dict):
        return joined(output.get("text")), []
    bundle = {mime: encodable(joined(value)) for mime, value in data.items()}
    text, images = display_text(bundle), []
    with suppress(ValueError):  # Bad base64.
        for _, encoded in encoded_images(bundle):
            content = base64.b64decode(encoded)
            # One that only claims to be an image would make a model's provider refuse the request.
            if mime := image_mime(content):
                images.append(Image(mime=mime, data=content))
        if rest := unshown(bundle):
            text += f"\n[{rest.mime} is in the file, but only PNG and JPEG can be shown here]"
    if not (text or images):
        text = f"[{', '.join(data)}]"
    return text.removeprefix("\n"), images


def _heading(cell: NotebookCell) -> str:
    count = "" if cell.execution_count is None else f" In[{cell.execution_count}]"
    return f"[{cell.index}] {cell.cell_type}{f' id={cell.id}' if cell.id else ''}{count}"


def _line(cell: NotebookCell, stored: dict[str, Any]) -> str:
    outputs = _outputs(stored)
    failed = any(output.get("output_type") == "error" for output in outputs)
    note = " (error)" if failed else " (has output)" if outputs else ""
    if cell.stale:
        note = " (stale error)" if failed else " (stale output)"
    return f"{_heading(cell)}{note}: {sanitise(cell.source)}{' …' if cell.truncated else ''}"


def _block(cell: NotebookCell) -> str:
    title = "output (stale: from an earlier source or run)" if cell.stale else "output"
    output = f"\n--- {title}\n{cell.output}" if cell.output else ""
    return f"--- {_heading(cell)}\n{sanitise(cell.source)}{output}"
