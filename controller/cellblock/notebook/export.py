"""Writes a session's transcript as a notebook."""

from collections.abc import Iterable
from typing import Any

from cellblock.errors import Conflict, NotFound
from cellblock.models.files import FileRef
from cellblock.models.notebooks import NotebookExported, SessionExport
from cellblock.models.notices import Notice
from cellblock.notebook.document import Notebook, in_lines
from cellblock.notebook.store import NotebookStore
from cellblock.notebook.view import encodable

# So that a run of the notebook gets past the cells that the session got past.
TAGS = {
    "error": "raises-exception",
    **dict.fromkeys(("timeout", "cancelled", "died"), "skip-execution"),
}
CUT = {"name": "stderr", "output_type": "stream", "text": "[Some output was not kept.]\n"}
NO_START = "The session's earliest calls were not recorded, and are missing."
NO_END = "The session's transcript is full, so its latest calls are missing."


def export(
    entries: Iterable[dict[str, Any]], request: SessionExport, store: NotebookStore
) -> NotebookExported:
    """Raises `NotFound` if there is nothing to write, and `Conflict` if the file exists."""
    notebook = Notebook.empty(request.path)
    notices: list[Notice] = []
    cut: list[int] = []
    count = code_cells = 0
    for entry in entries:
        if "code" in entry:
            # A cell whose kernel died has no count, and without one its outputs read as stale.
            count = entry["execution_count"] or count + 1
            code_cells += 1
            if entry["cut"]:
                cut.append(len(notebook))
            _add_code(notebook, entry, count)
            continue
        if entry.get("from_start") is False:
            notices.append(Notice("export_incomplete", NO_START, missing="start"))
        elif entry.get("full"):
            notices.append(Notice("export_incomplete", NO_END, missing="end"))
        elif "note" not in entry:
            continue
        notebook.insert(len(notebook), "markdown", f"> {entry.get('note') or notices[-1]}")
    if not code_cells:
        raise NotFound("The session has no recorded cells, so there is nothing to export.")
    if cut:
        sentence = f"Some output of {len(cut)} cells was too large to keep, first in cell {cut[0]}."
        notices.append(Notice("export_outputs_cut", sentence, count=len(cut), first_cell=cut[0]))
    with store.slot(FileRef(path=request.path)) as slot:
        if slot.exists and not request.overwrite:
            raise Conflict(f"{request.path} already exists. Choose another name, or overwrite it.")
        revision, path = slot.save(notebook), encodable(slot.path)
    return NotebookExported(
        text="\n".join([f"Wrote {len(notebook)} cells to {path}.", *notices]),
        path=path,
        revision=revision,
        total_cells=len(notebook),
        notices=notices,
    )


def _add_code(notebook: Notebook, entry: dict[str, Any], count: int) -> None:
    metadata: dict[str, Any] = {}
    if tag := TAGS.get(entry["status"]):
        metadata["tags"] = [tag]
    if entry.get("title"):
        metadata["title"] = entry["title"]
    source = f"%%bash\n{entry['code']}" if entry.get("bash") else entry["code"]
    outputs = in_lines([*entry["outputs"], CUT] if entry["cut"] else entry["outputs"])
    fields = {"metadata": metadata, "execution_count": count, "outputs": outputs}
    notebook.insert(len(notebook), "code", source, **fields)
