"""What the HTTP server and `Remote` agree on, beyond the table of operations."""

from typing import Annotated

from pydantic import Field

from cellblock.errors import CellblockError, InvalidRequest
from cellblock.models.artifacts import ArtifactRef
from cellblock.models.base import Done, Request, Response
from cellblock.models.files import FileInfo, FileRef, FileSource
from cellblock.models.operations import Operation

MAX_BODY_BYTES = 96 << 20  # An exec's standard input, in base64, fits.
LOOPBACK = ("localhost", "127.0.0.1", "::1")
EVENTS = "text/event-stream"
REQUEST_ID = r"^[A-Za-z0-9_-]{1,64}$"


class Bytes(Response):
    """Stands for a response that is a file's content, and not JSON."""


class RequestRef(Request):
    """Names an HTTP request that is running."""

    request: Annotated[str, Field(pattern=REQUEST_ID, description="Its `X-Request-Id`.")]


GET_ARTIFACT = Operation("download_artifact", "GET /v1/artifacts/{id}/content", ArtifactRef, Bytes)
GET_FILE = Operation("download_file", "GET /v1/files/content", FileSource, Bytes)
PUT_FILE = Operation("upload_file", "PUT /v1/files/content", FileRef, FileInfo)
CANCEL = Operation("cancel_request", "DELETE /v1/requests/{request}", RequestRef, Done)


class WrongMethod(InvalidRequest):
    """The path exists, but does not take this HTTP method."""

    code = "wrong_method"
    http_status = 405


class Problem(Response):
    """An error, as JSON has it."""

    code: str = Field(description="The kind of error, such as `invalid_request` or `busy`.")
    message: str
    request: str | None = Field(description="The request's id in the audit log.")


class Failure(Response):
    """The body of every response that is not a 200."""

    error: Problem

    @classmethod
    def of(cls, error: CellblockError, request: str | None) -> "Failure":
        """The body for an error of the request with that id."""
        message = str(error).encode(errors="replace").decode()  # It may quote a file's name.
        return cls(error=Problem(code=error.code, message=message, request=request))

    def as_error(self) -> CellblockError:
        """The exception that the server raised, found by its code."""
        kinds = [CellblockError]
        for kind in kinds:
            if kind.code == self.error.code:
                return kind(self.error.message)
            kinds += kind.__subclasses__()
        return CellblockError(self.error.message)
