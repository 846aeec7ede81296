"""Notebooks: edits, and bounded views."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cellblock.models.artifacts import Artifact
from cellblock.models.base import Env, PathText, Response, SessionName, Text
from cellblock.models.calls import CellError, State, Status
from cellblock.models.files import FileRef
from cellblock.models.notices import WithNotices

MAX_SOURCE_CHARS = 10_000_000

Action = Literal["edit", "insert", "delete"]
CellType = Literal["code", "markdown", "raw"]
Label = Annotated[Text, Field(min_length=1, max_length=200)]


class NotebookEdit(FileRef):
    action: Action
    cell_index: int | None = Field(None, description="From 0. For `insert`, the new cell's place.")
    cell_id: Label | None = Field(None, description="For `insert`, the cell to insert after.")
    content: Text | None = Field(None, max_length=MAX_SOURCE_CHARS, description="The new source.")
    cell_type: CellType | None = Field(None, description="For `insert`; `code` by default.")
    if_revision: Label | None = Field(None, description="Refuse if the file has changed since.")


class NotebookEdited(Response):
    text: str
    path: str = Field(description="Relative to the workspace.")
    action: Action
    cell_index: int
    cell_type: str
    total_cells: int
    cell_source: str = Field(description="The new source, or after `delete` the old.")
    cell_id: str | None
    revision: str


class NotebookRead(FileRef):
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
    index: int
    id: str | None
    cell_type: str
    execution_count: int | None
    source: str = Field(description="In an outline, the start of the first line.")
    output: str = Field(description="The outputs as text; empty in an outline.")
    truncated: bool = Field(description="Whether any of the source or the outputs is left out.")


class NotebookView(Response):
    text: str
    path: str = Field(description="Relative to the workspace.")
    revision: str
    total_cells: int
    cells: list[NotebookCell]
    next_index: int | None = Field(description="The first cell that did not fit, if any.")


class NotebookCreate(FileRef):
    """Make an empty Python notebook, where no file is."""


class NotebookRun(FileRef):
    output: PathText | None = Field(None, description="Save here, and leave `path` as it is.")
    session: SessionName | None = Field(None, description="By default, a new one in its folder.")
    timeout: float | None = Field(None, description="Seconds for each cell, 1 to 600.")
    env: Env | None = None


class NotebookRan(WithNotices):
    kind: Literal["notebook"] = "notebook"
    ok: bool
    status: Status
    text: str
    path: str = Field(description="Where the outputs were saved, relative to the workspace.")
    revision: str
    cells_run: int
    code_cells: int = Field(description="How many there were to run.")
    error: CellError | None
    artifacts: list[Artifact]
    state: State
