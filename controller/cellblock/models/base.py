"""What all models have in common."""

import base64
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from cellblock.errors import InvalidRequest, explain


class Response(BaseModel):
    """What a controller answers. Unknown fields are ignored, so a server may be the newer one."""

    # Schemas are built on first use, so a command pays only for the models that it touches.
    model_config = ConfigDict(defer_build=True, json_schema_serialization_defaults_required=True)


class Request(BaseModel):
    """What a caller asks. Unknown fields are refused, since they are likely to be typos."""

    model_config = ConfigDict(defer_build=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def of(cls, /, **fields: Any) -> Self:
        """Build a request from a caller's arguments, or raise `InvalidRequest`."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None


class Nothing(Request):
    """The request of an operation that takes no arguments."""


class Done(Response):
    """The response of an operation that has only a sentence to say."""

    text: str


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"holds a lone surrogate at position {error.start}") from None
    return text


def _from_base64(data: object) -> object:
    return base64.b64decode(data, validate=True) if isinstance(data, str) else data


def _explained(words: str) -> WrapValidator:
    """pydantic's own message for a pattern is the pattern."""

    def check(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError as error:
            if error.errors()[0]["type"] == "string_pattern_mismatch":
                raise ValueError(words) from None
            raise

    return WrapValidator(check)


_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_AS_A_NAME = _explained("should be 1 to 64 letters, digits and _.-, and not start with . or -")
_AS_A_VARIABLE = _explained("should be letters, digits and _, and not start with a digit")
_WITHOUT_NUL = _explained("should hold no NUL character")

Text = Annotated[str, AfterValidator(_encodable)]
Binary = Annotated[
    bytes,
    BeforeValidator(_from_base64),
    PlainSerializer(lambda data: base64.b64encode(data).decode(), str, when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
# Linux takes 128 KiB for one argument or variable.
Argument = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=130_000), _WITHOUT_NUL]
PathText = Annotated[str, Field(pattern=r"^[^\x00]*$", min_length=1, max_length=4096), _WITHOUT_NUL]
EnvName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=256), _AS_A_VARIABLE]
Env = Annotated[dict[EnvName, Argument], Field(max_length=256)]
Name = Annotated[str, Field(pattern=f"^{_NAME}$"), _AS_A_NAME]

# A leading "~" marks an unnamed session: it has no record, and ends with its controller.
SessionName = Annotated[str, Field(pattern=f"^~?{_NAME}$"), _AS_A_NAME]
