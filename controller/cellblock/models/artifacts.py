"""Artifacts: stored output, and pages of it."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cellblock.models.base import Request, Response, Text

Position = Annotated[int, Field(ge=1, le=2**53)]
ImageMime = Literal["image/png", "image/jpeg"]
OutputBound = Annotated[
    int, Field(ge=256, le=2**53, description="Lowers that setting for this request.")
]


class Artifact(Response):
    """A stored file: output that did not fit a result, or a file from `$ARTIFACTS`."""

    id: str
    name: str
    mime: str
    size: int
    lines: int
    created: datetime


class ArtifactList(Response):
    """A workspace's artifacts, newest first."""

    artifacts: list[Artifact]


class ArtifactRef(Request):
    """Names one artifact."""

    id: Text = Field(max_length=200, description="The id, with or without `artifact://`.")


class ArtifactRead(ArtifactRef):
    """Asks for some lines of an artifact, or searches it."""

    offset: Position = Field(1, description="The first line, from 1.")
    limit: Position = Field(200, description="The most lines to return.")
    column: Position = Field(1, description="The byte of the first line to start at, from 1.")
    search: Text | None = Field(
        None,
        min_length=1,
        max_length=1000,
        pattern=r"^[^\n]*$",
        description="Return only the lines that hold this literal text, numbered.",
    )
    max_output_bytes: OutputBound | None = None


class ArtifactPage(Response):
    """Some lines of an artifact, and where the next ones start."""

    text: str
    total_lines: int
    next_offset: int | None = Field(description="Where the next page starts; null at the end.")
    next_column: int = Field(1, description="Above 1 when this page ends inside a line.")
    mime: str = Field("text/plain", description="The artifact's type.")
    is_binary: bool = Field(False, description="If so, `text` is only a placeholder.")
    image_mime: ImageMime | None = Field(None, description="Set if the artifact is such an image.")
