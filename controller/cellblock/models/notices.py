"""Notices: what a result says beside the code's own output."""

from typing import Any, Self

from pydantic import Field, GetCoreSchemaHandler, computed_field, model_validator
from pydantic_core import CoreSchema, core_schema

from cellblock.models.base import Response


class Notice(str):
    """A sentence for a person or a model, with a `code` and `fields` for a program.

    It is a string, so it prints and compares as its sentence does. The wording may change in any
    release. Codes and their fields do not; docs/notices.md lists them.
    """

    code: str
    fields: dict[str, Any]

    def __new__(cls, code: str, text: str, /, **fields: Any) -> Self:
        """The string is `text`. docs/notices.md has each `code` and its `fields`."""
        notice = super().__new__(cls, text)
        notice.code, notice.fields = code, fields
        return notice

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, __: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_wrap_validator_function(
            lambda value, as_text: (
                value if isinstance(value, cls) else cls("other", as_text(value))
            ),
            core_schema.str_schema(),
        )


class NoticeDetail(Response):
    """A notice as JSON has it."""

    code: str
    text: str
    fields: dict[str, Any]


class WithNotices(Response):
    """In JSON, `notices` has the sentences, and `notice_details` has them with their codes."""

    notices: list[Notice] = Field([], description="Each is at the end of `text` too.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notice_details(self) -> list[NoticeDetail]:
        """Each of `notices`, with its code and fields."""
        return [NoticeDetail(code=n.code, text=str(n), fields=n.fields) for n in self.notices]

    @model_validator(mode="before")
    @classmethod
    def _restore_codes(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("notice_details")):
            return values
        details = map(NoticeDetail.model_validate, values["notice_details"])
        return values | {"notices": [Notice(d.code, d.text, **d.fields) for d in details]}
