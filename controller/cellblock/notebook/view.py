"""A notebook as bounded text. Sandboxed code may have written any of it, in any shape."""

from typing import Any

from cellblock.models.notebooks import NotebookCell, NotebookView
from cellblock.notebook.document import Notebook, joined
from cellblock.output.mime import display_text
from cellblock.sanitiser import sanitise

OUTLINE_CHARS = 100
FRAME_BYTES = 160  # Set aside for a cell's heading and for the line that says where to go on.


def view(notebook: Notebook, indexes: range, outline: bool, budget: int) -> NotebookView:
    """As many of these cells as fit `budget` bytes. Only a first cell that does not fit is cut."""
    path, total = encodable(notebook.path), len(notebook)
    blocks = [f"{sanitise(path)}: {total} cells, revision {notebook.revision}"]
    room = budget - len(blocks[0].encode()) - FRAME_BYTES
    cells: list[NotebookCell] = []
    for index in indexes:
        stored = notebook.cell(index)
        cell = _outlined(stored, index) if outline else _whole(stored, index, max(room, 0))
        block = _line(cell, stored) if outline else _block(cell)
        room -= len(block.encode()) + 1
        if cells and (room < 0 or (cell.truncated and not outline)):
            break
        cells.append(cell)
        blocks.append(block)
    next_index = indexes[len(cells)] if len(cells) < len(indexes) else None
    if next_index is not None:
        also = " and outline=true" if outline else ""
        blocks.append(f"[More cells follow. Read on with cell_index={next_index}{also}.]")
    return NotebookView(
        text="\n".join(blocks).encode()[:budget].decode(errors="ignore"),
        path=path,
        revision=notebook.revision,
        total_cells=total,
        cells=cells,
        next_index=next_index,
    )


def labels(cell: dict[str, Any]) -> tuple[str, str | None]:
    """A cell's type and id."""
    return _label(cell.get("cell_type")) or "unknown", _label(cell.get("id"))


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _label(value: object) -> str | None:
    return " ".join(sanitise(encodable(value[:200])).split()) if isinstance(value, str) else None


def _outlined(stored: dict[str, Any], index: int) -> NotebookCell:
    source = joined(stored.get("source")).strip()
    start = source[:OUTLINE_CHARS].partition("\n")[0]
    return _cell(stored, index, encodable(start.rstrip()), "", truncated=start != source)


def _whole(stored: dict[str, Any], index: int, room: int) -> NotebookCell:
    texts = (_output_text(output) for output in _outputs(stored))
    source = encodable(joined(stored.get("source")))
    output = encodable("\n".join(text.removesuffix("\n") for text in texts))
    # The source comes first, since an edit replaces all of it.
    shown_source = _cut(source, room - min(len(output), room // 4))
    shown_output = _cut(output, room - len(shown_source.encode()))
    truncated = (shown_source, shown_output) != (source, output)
    return _cell(stored, index, shown_source, sanitise(shown_output), truncated)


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
    )


def _outputs(cell: dict[str, Any]) -> list[dict[str, Any]]:
    outputs = cell.get("outputs")
    return [item for item in outputs if isinstance(item, dict)] if isinstance(outputs, list) else []


def _output_text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        frames = output.get("traceback")
        traceback = "\n".join(map(joined, frames)) if isinstance(frames, list) else ""
        return traceback or f"{joined(output.get('ename'))}: {joined(output.get('evalue'))}"
    if isinstance(data := output.get("data"), dict):
        bundle = {mime: encodable(joined(value)) for mime, value in data.items()}
        return display_text(bundle) or f"[{', '.join(data)}]"
    return joined(output.get("text"))


def _cut(text: str, room: int) -> str:
    """Keep both ends: a traceback's point is in its last line."""
    data = text.encode()
    if len(data) <= room:
        return text
    keep = max(room - 40, 0) // 2
    start, end = (part.decode(errors="ignore") for part in (data[:keep], data[len(data) - keep :]))
    return f"{start}\n[{len(data) - 2 * keep:,} bytes left out]\n{end}"


def _heading(cell: NotebookCell) -> str:
    count = "" if cell.execution_count is None else f" In[{cell.execution_count}]"
    return f"[{cell.index}] {cell.cell_type}{f' id={cell.id}' if cell.id else ''}{count}"


def _line(cell: NotebookCell, stored: dict[str, Any]) -> str:
    outputs = _outputs(stored)
    failed = any(output.get("output_type") == "error" for output in outputs)
    note = " (error)" if failed else " (has output)" if outputs else ""
    return f"{_heading(cell)}{note}: {sanitise(cell.source)}{' …' if cell.truncated else ''}"


def _block(cell: NotebookCell) -> str:
    output = f"\n--- output\n{cell.output}" if cell.output else ""
    return f"--- {_heading(cell)}\n{sanitise(cell.source)}{output}"
