"""The notebook editor. It works on the host's files, runs nothing, and needs no kernel."""

from cellblock.errors import Conflict, InvalidRequest
from cellblock.models.notebooks import (
    NotebookCreate,
    NotebookEdit,
    NotebookEdited,
    NotebookRead,
    NotebookView,
)
from cellblock.notebook.document import Notebook, joined, lines
from cellblock.notebook.store import NotebookStore
from cellblock.notebook.view import encodable, labels, view
from cellblock.settings import Settings
from cellblock.workspace import Workspace

SUMMARIES = {
    "edit": "Replaced cell {index} ({type})",
    "insert": "Inserted {type} cell at position {index}",
    "delete": "Deleted cell {index} ({type})",
}


class NotebookEditor:
    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.store = NotebookStore(workspace, settings)
        self._budget = settings.max_output_bytes

    def edit(self, request: NotebookEdit) -> NotebookEdited:
        if request.content is None and request.action != "delete":
            raise InvalidRequest(
                f"content is required to {request.action} a cell of {request.path}. Empty is fine."
            )
        with self.store.slot(request) as slot:
            notebook = slot.load(request.if_revision)
            if request.action == "insert":
                index = _insertion_point(notebook, request)
                notebook.insert(index, request.cell_type or "code", request.content or "")
            else:
                index = notebook.find(request.cell_index, request.cell_id)
            if request.action == "edit":
                notebook.update(index, source=lines(request.content or ""))
            cell = notebook.cell(index)
            if request.action == "delete":
                notebook.delete(index)
            revision = slot.save(notebook)
        cell_type, cell_id = labels(cell)
        summary = SUMMARIES[request.action].format(index=index, type=cell_type)
        return NotebookEdited(
            text=f"{summary}. Notebook now has {len(notebook)} cells.",
            path=encodable(notebook.path),
            action=request.action,
            cell_index=index,
            cell_type=cell_type,
            total_cells=len(notebook),
            cell_source=encodable(joined(cell.get("source"))),
            cell_id=cell_id,
            revision=revision,
        )

    def read(self, request: NotebookRead) -> NotebookView:
        notebook = self.store.load(request)
        named = request.cell_index is not None or request.cell_id is not None
        start = notebook.find(request.cell_index, request.cell_id) if named else 0
        count = request.count or (len(notebook) if request.outline or not named else 1)
        indexes = range(len(notebook))[start : start + count]
        return view(notebook, indexes, bool(request.outline), self._budget)

    def create(self, request: NotebookCreate) -> NotebookView:
        with self.store.slot(request) as slot:
            if slot.exists:
                raise Conflict(f"{request.path} already exists. Edit it, or choose another name.")
            notebook = Notebook.empty(slot.path)
            slot.save(notebook)
        created = view(notebook, range(0), outline=True, budget=self._budget)
        created.text = f"Created {created.text}"
        return created


def _insertion_point(notebook: Notebook, request: NotebookEdit) -> int:
    if request.cell_id is None:
        return notebook.checked_index(request.cell_index, last=len(notebook))
    index = notebook.find(None, request.cell_id) + 1
    if request.cell_index not in (None, index):
        raise Conflict(
            f"The position after the cell {request.cell_id!r} of {notebook.path} is {index}, "
            f"not {request.cell_index}. Give only one of cell_index and cell_id."
        )
    return index
