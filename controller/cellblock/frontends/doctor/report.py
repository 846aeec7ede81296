"""What `doctor` found."""

from typing import Literal, Self

from pydantic import Field

from cellblock.models.base import Response
from cellblock.sanitiser import sanitise


class Check(Response):
    name: str
    status: Literal["pass", "fail", "skip", "warn"]
    detail: str
    fix: str | None = None

    @classmethod
    def of(cls, name: str, guarantee: str, problems: list[str], fix: str) -> Self:
        if problems:
            return cls(name=name, status="fail", detail=sanitise("; ".join(problems)), fix=fix)
        return cls(name=name, status="pass", detail=guarantee)


class Report(Response):
    ok: bool = Field(description="Whether no check failed.")
    checks: list[Check]
