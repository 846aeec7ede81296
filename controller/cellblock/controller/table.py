"""Pairs each operation with the function that carries it out."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from cellblock.controller.parts import Parts
from cellblock.models.operations import Operation, RequestT, ResponseT
from cellblock.output.events import EventBuffer

Handler = Callable[[Parts, RequestT], Awaitable[ResponseT]]
StreamingHandler = Callable[[Parts, RequestT, EventBuffer | None], Awaitable[ResponseT]]

# The function for each operation, by its name. The decorators let mypy check that the two fit.
HANDLERS: dict[str, Callable[..., Awaitable[Any]]] = {}


def handles(
    operation: Operation[RequestT, ResponseT],
) -> Callable[[Handler[RequestT, ResponseT]], object]:
    """Decorates the function for an operation that has only a response."""
    return partial(HANDLERS.setdefault, operation.name)


def streams(
    operation: Operation[RequestT, ResponseT],
) -> Callable[[StreamingHandler[RequestT, ResponseT]], object]:
    """Decorates one for an operation that has progress too, which goes into its `events`."""
    return partial(HANDLERS.setdefault, operation.name)
