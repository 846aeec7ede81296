"""What `doctor` found."""

from typing import Literal, Self

from pydantic import Field

from cellblock.models.base import Response
from cellblock.sanitiser import sanitise


class Check(Response):
    """One thing that was examined. `fix` says what to do if it did not pass."""

    name: str
    status: Literal["pass", "fail", "skip", "warn"]
    detail: str
    fix: str | None = None

    @classmethod
    def of(cls, name: str, guarantee: str, problems: list[str], fix: str) -> Self:
        """A failure that lists the `problems`, or with none a pass that states the `guarantee`."""
        if problems:
            return cls(name=name, status="fail", detail=sanitise("; ".join(problems)), fix=fix)
        return cls(name=name, status="pass", detail=guarantee)


class Report(Response):
    """All of the checks, in the order in which they are shown."""

    ok: bool = Field(description="Whether no check failed.")
    checks: list[Check]
