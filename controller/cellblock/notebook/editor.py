"""The notebook editor. It works on the host's files, runs nothing, and needs no kernel."""

from typing import Any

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
from cellblock.notebook.view import Room, encodable, labels, shortened, view
from cellblock.sanitiser import sanitise
from cellblock.settings import Settings
from cellblock.workspace import Workspace

SUMMARIES = {
    "edit": "Replaced cell {index} ({type})",
    "insert": "Inserted {type} cell at position {index}",
    "delete": "Deleted cell {index} ({type})",
    "move": "Moved {type} cell to position {index}",
    "clear_outputs": "Cleared the outputs of cell {index} ({type})",
}


class NotebookEditor:
    """Reads and changes notebooks. A request that is refused leaves the file as it was."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.store = NotebookStore(workspace, settings)
        self._settings = settings

    def edit(self, request: NotebookEdit) -> NotebookEdited:
        """Make one change and save it. Raises `Conflict` if the file is not as expected."""
        _check_arguments(request)
        names_no_cell = request.cell_index is None and request.cell_id is None
        index = cell_type = cell_id = source = None
        with self.store.slot(request) as slot:
            notebook = slot.load(request.if_revision)
            if request.action == "clear_outputs" and names_no_cell:
                _check_unchanged(request, {})
                cleared = sum(map(notebook.clear_outputs, range(len(notebook))))
                summary = f"Cleared the outputs of {cleared} cells"
            else:
                index, cell = _change_cell(notebook, request)
                cell_type, cell_id = labels(cell)
                source = encodable(joined(cell.get("source")))
                summary = SUMMARIES[request.action].format(index=index, type=cell_type)
            revision = slot.save(notebook)
        text = f"{summary}. Notebook now has {len(notebook)} cells."
        if request.action == "delete" and source:
            text += "\nIts source was:\n"
            room = Room.of(self._settings, request).text_bytes - len(text)
            text += shortened(sanitise(source), room)
        return NotebookEdited(
            text=text,
            path=encodable(notebook.path),
            action=request.action,
            cell_index=index,
            cell_type=cell_type,
            total_cells=len(notebook),
            cell_source=source,
            cell_id=cell_id,
            revision=revision,
        )

    def read(self, request: NotebookRead) -> NotebookView:
        """An outline, or some cells with their outputs, within the bounds on a result."""
        notebook = self.store.load(request)
        named = request.cell_index is not None or request.cell_id is not None
        start = notebook.find(request.cell_index, request.cell_id) if named else 0
        count = request.count or (len(notebook) if request.outline or not named else 1)
        indexes = range(len(notebook))[start : start + count]
        return view(notebook, indexes, bool(request.outline), Room.of(self._settings, request))

    def create(self, request: NotebookCreate) -> NotebookView:
        """Write a notebook with no cells. Raises `Conflict` if the path is taken."""
        with self.store.slot(request) as slot:
            if slot.exists:
                raise Conflict(f"{request.path} already exists. Edit it, or choose another name.")
            notebook = Notebook.empty(slot.path)
            slot.save(notebook)
        created = view(notebook, range(0), outline=True, room=Room.of(self._settings))
        created.text = f"Created {created.text}"
        return created


def _check_arguments(request: NotebookEdit) -> None:
    action, path = request.action, request.path
    changes_only_the_type = action == "edit" and request.cell_type is not None
    if action in ("edit", "insert") and request.content is None and not changes_only_the_type:
        raise InvalidRequest(f"content is required to {action} a cell of {path}. Empty is fine.")
    if action == "move" and request.to_index is None:
        raise InvalidRequest(f"to_index is required to move a cell of {path}.")
    if action != "move" and request.to_index is not None:
        raise InvalidRequest(f"to_index is for move, and not for {action}. {path} is as it was.")


def _check_unchanged(request: NotebookEdit, cell: dict[str, Any]) -> None:
    """For an action that sets no source or type. Models often repeat a cell's, or send blanks."""
    has_other_source = request.content and request.content != joined(cell.get("source"))
    has_other_type = request.cell_type not in (None, cell.get("cell_type"))
    if has_other_source or has_other_type:
        argument = "content" if has_other_source else "cell_type"
        raise InvalidRequest(
            f"{request.action} cannot set {argument}, so {request.path} is as it was. "
            "Leave it out, or use edit."
        )


def _change_cell(notebook: Notebook, request: NotebookEdit) -> tuple[int, dict[str, Any]]:
    """Returns the cell and its index: as they are now, or for a deleted cell as they were."""
    if request.action == "insert":
        index = _insertion_point(notebook, request)
        notebook.insert(index, request.cell_type or "code", request.content or "")
        return index, notebook.cell(index)
    index = notebook.find(request.cell_index, request.cell_id)
    cell = notebook.cell(index)
    if request.action == "edit":
        if request.cell_type and request.cell_type != cell.get("cell_type"):
            notebook.change_type(index, request.cell_type)
        if request.content is not None and request.content != joined(cell.get("source")):
            notebook.update(index, source=lines(request.content))
            notebook.mark_stale(index)
        return index, notebook.cell(index)
    _check_unchanged(request, cell)
    if request.action == "delete":
        notebook.delete(index)
    elif request.action == "clear_outputs":
        notebook.clear_outputs(index)
    else:
        to_index = notebook.checked_index(request.to_index, last=len(notebook) - 1)
        notebook.move(index, to_index)
        return to_index, cell
    return index, cell


def _insertion_point(notebook: Notebook, request: NotebookEdit) -> int:
    if request.cell_id is None and request.cell_index is None:
        return len(notebook)
    if request.cell_id is None:
        return notebook.checked_index(request.cell_index, last=len(notebook))
    index = notebook.find(None, request.cell_id) + 1
    if request.cell_index not in (None, index):
        raise Conflict(
            f"The position after the cell {request.cell_id!r} of {notebook.path} is {index}, "
            f"not {request.cell_index}. Give only one of cell_index and cell_id."
        )
    return index
