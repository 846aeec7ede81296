"""Notebooks: edits, and bounded views."""

import json
import keyword
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cellblock.models.artifacts import Artifact, OutputBound
from cellblock.models.base import Env, PathText, Response, SessionName, Text
from cellblock.models.calls import CellError, Image, State, Status
from cellblock.models.files import FileRef
from cellblock.models.notices import WithNotices
from cellblock.models.sessions import SessionRef

MAX_SOURCE_CHARS = 10_000_000

Action = Literal["edit", "insert", "delete", "move", "clear_outputs"]
CellType = Literal["code", "markdown", "raw"]
Label = Annotated[Text, Field(min_length=1, max_length=200)]


class Bounded(FileRef):
    """A request that may ask for a smaller answer than the settings of these names allow."""

    max_output_bytes: OutputBound | None = None
    max_media_bytes: int | None = Field(None, ge=0, le=2**53, description="Lowers the setting.")


class NotebookEdit(Bounded):
    """Change one cell. With none named, `insert` appends and `clear_outputs` takes every cell."""

    action: Action
    cell_index: int | None = Field(None, description="From 0. For `insert`, the new cell's place.")
    cell_id: Label | None = Field(None, description="For `insert`, the cell to insert after.")
    content: Text | None = Field(None, max_length=MAX_SOURCE_CHARS, description="The new source.")
    cell_type: CellType | None = Field(None, description="A new cell is `code` by default.")
    to_index: int | None = Field(None, description="For `move`, the cell's new index.")
    if_revision: Label | None = Field(None, description="Refuse if the file has changed since.")


class NotebookEdited(Response):
    """What an edit did. The cell's fields are null after `clear_outputs` on every cell."""

    text: str
    path: str = Field(description="Relative to the workspace.")
    action: Action
    cell_index: int | None = Field(description="Where the cell is now, or after `delete` was.")
    cell_type: str | None
    total_cells: int
    cell_source: str | None = Field(description="The new source, or after `delete` the old.")
    cell_id: str | None
    revision: str


class NotebookRead(Bounded):
    """With no cell named, an outline of one line a cell. Otherwise whole cells, with outputs."""

    cell_index: int | None = Field(None, description="The first cell to show, from 0.")
    cell_id: Label | None = Field(None, description="The first cell to show.")
    count: int | None = Field(None, ge=1, description="How many cells; 1 if a cell is named.")
    outline: bool | None = Field(None, description="One line a cell, or whole cells.")

    @model_validator(mode="after")
    def _outline_unless_cells_are_named(self) -> Self:
        if self.outline is None:
            self.outline = (self.cell_index, self.cell_id, self.count) == (None, None, None)
        return self


class NotebookCell(Response):
    """One cell as a read shows it, cut to fit the answer. `index` is from 0."""

    index: int
    id: str | None
    cell_type: str
    execution_count: int | None
    source: str = Field(description="In an outline, the start of the first line.")
    output: str = Field(description="The outputs as text; empty in an outline.")
    truncated: bool = Field(description="Whether any of the source or the outputs is left out.")
    stale: bool = Field(False, description="Whether the outputs are from an earlier source or run.")


class NotebookView(WithNotices):
    """Some of a notebook's cells, within the bounds of one result."""

    text: str
    path: str = Field(description="Relative to the workspace.")
    revision: str
    total_cells: int
    cells: list[NotebookCell]
    images: list[Image] = Field([], description="Those of `cells`, in order; none in an outline.")
    next_index: int | None = Field(description="The first cell that did not fit, if any.")


class NotebookCreate(FileRef):
    """Make an empty Python notebook, where no file is."""


class NotebookRun(Bounded):
    """Run every code cell, one cell, or a range of them."""

    cell_index: int | None = Field(None, description="Run only this cell.")
    cell_id: Label | None = Field(None, description="Run only this cell.")
    from_index: int | None = Field(None, description="The first cell to run.")
    to_index: int | None = Field(None, description="The last cell to run.")
    parameters: dict[str, Any] | None = Field(None, description="As in papermill.")
    output: PathText | None = Field(None, description="Save here, and leave `path` as it is.")
    keep: bool = Field(
        False, description="Run in the notebook's own session, as a run of some cells always does."
    )
    session: SessionName | None = Field(None, description="By default, one in its folder.")
    timeout: float | None = Field(None, description="Seconds for each cell, 1 to 600.")
    env: Env | None = None

    @property
    def is_partial(self) -> bool:
        """Whether it names a cell or a range, even one that covers the whole notebook."""
        return (self.cell_index, self.cell_id, self.from_index, self.to_index) != (None,) * 4

    @field_validator("parameters")
    @classmethod
    def _as_json(cls, parameters: dict[str, Any] | None) -> Any:
        """The same values whichever way they came, and only ones that have a Python literal."""
        for name in parameters or ():
            if not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"{name!r:.100} is not a name for a Python variable")
        try:
            text = json.dumps(parameters, allow_nan=False, ensure_ascii=False)
            return json.loads(text.encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"should hold only JSON values ({error})") from None

    @model_validator(mode="after")
    def _one_cell_or_a_range(self) -> Self:
        names_a_cell = self.cell_index is not None or self.cell_id is not None
        if names_a_cell and (self.from_index is not None or self.to_index is not None):
            raise ValueError("give either one cell, or from_index and to_index")
        if self.to_index is not None and (self.from_index or 0) > self.to_index:
            raise ValueError("to_index should not come before from_index")
        return self


class NotebookRan(WithNotices):
    """How a run ended. `text` and `images` have the outputs that fit; the file has them all."""

    kind: Literal["notebook"] = "notebook"
    ok: bool
    status: Status
    text: str
    path: str = Field(description="Where the outputs were saved, relative to the workspace.")
    revision: str
    cells_run: int
    code_cells: int = Field(description="How many there were to run.")
    error: CellError | None
    images: list[Image] = []
    artifacts: list[Artifact]
    state: State
    session: str | None = Field(None, description="The session that has the variables, if any.")


class SessionExport(SessionRef):
    """Write the cells that a session has run as a notebook, with their outputs."""

    path: PathText = Field(description="Relative to the workspace.")
    overwrite: bool = Field(False, description="Replace the file if it exists.")


class NotebookExported(WithNotices):
    """The notebook that was written from what a session has run."""

    text: str
    path: str = Field(description="Relative to the workspace.")
    revision: str
    total_cells: int
