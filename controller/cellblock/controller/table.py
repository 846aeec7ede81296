"""Pairs each operation with the function that carries it out."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from cellblock.controller.parts import Parts
from cellblock.models.operations import Answer, Asked, Operation
from cellblock.output.events import EventBuffer

Handler = Callable[[Parts, Asked], Awaitable[Answer]]
StreamingHandler = Callable[[Parts, Asked, EventBuffer | None], Awaitable[Answer]]

# The function for each operation, by its name. The decorators let mypy check that the two fit.
HANDLERS: dict[str, Callable[..., Awaitable[Any]]] = {}


def handles(operation: Operation[Asked, Answer]) -> Callable[[Handler[Asked, Answer]], object]:
    """Decorates the function for an operation that has only a response."""
    return partial(HANDLERS.setdefault, operation.name)


def streams(
    operation: Operation[Asked, Answer],
) -> Callable[[StreamingHandler[Asked, Answer]], object]:
    """Decorates one for an operation that has progress too, which goes into its `events`."""
    return partial(HANDLERS.setdefault, operation.name)
