"""The `sandbox` fixture. pytest imports this for every run, so it imports nothing until used."""

import os
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from cellblock import Sandbox


@pytest.fixture(scope="session")
def sandbox_settings() -> dict[str, Any]:
    """The keywords of each test's `Sandbox`. Override this fixture to give some."""
    return {}


@pytest.fixture
def sandbox(
    request: pytest.FixtureRequest, sandbox_settings: dict[str, Any]
) -> Iterator["Sandbox"]:
    """A cellblock `Sandbox` with a fresh session. If the test fails, its calls are shown."""
    from cellblock import Sandbox

    root = request.config.rootpath
    workspace = root / os.path.expanduser(os.environ.get("CELLBLOCK_WORKSPACE", ""))
    settings: dict[str, Any] = {"workspace": workspace} | sandbox_settings
    with Sandbox(**settings) as box:
        _record(box._inner.transport, partial(request.node.add_report_section, "call", "sandbox"))
        yield box


def _record(transport: Any, show: Callable[[str], None]) -> None:
    """All of a sandbox's sessions share its transport, so this sees every call."""
    perform, stream, last = transport.perform, transport.stream, None

    def note(request: Any, answer: Any) -> None:
        nonlocal last
        # A stream may be made of `perform`, and then its result comes by twice.
        if hasattr(answer, "ok") and hasattr(answer, "text") and answer is not last:
            last = answer
            sent = [cell.code for cell in getattr(request, "cells", [])] or [
                getattr(request, "command" if answer.kind == "result" else "path")
            ]
            quoted = "".join(f">>> {line}\n" for code in sent for line in code.splitlines())
            show(f"{quoted}{answer.text}".rstrip() + f"\n[{answer.status}]")

    async def performing(operation: Any, request: Any, *rest: Any) -> Any:
        note(request, answer := await perform(operation, request, *rest))
        return answer

    async def streaming(operation: Any, request: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(stream(operation, request)) as events:
            async for event in events:
                note(request, event)
                yield event

    transport.perform, transport.stream = performing, streaming
