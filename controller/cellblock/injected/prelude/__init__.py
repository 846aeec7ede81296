"""The code that every kernel is given before its first cell, and the calls into it.

The other files here run in the kernel, in one namespace, on whatever Python it has.
"""

import functools
import inspect
from importlib import resources
from typing import Any

SETUP_REPORT = "application/x-cellblock-setup"


@functools.cache
def installation() -> str:
    sources = [
        resources.files(__name__).joinpath(name).read_text("utf-8")
        for name in ("tools.py", "loops.py", "imports.py", "shell.py")
    ]
    # Its own namespace keeps the prelude working when a cell shadows `print` or `open`. Every new
    # kernel waits for this, and it is quickest file by file, with annotations left unevaluated.
    sources = [f"from __future__ import annotations; {source}" for source in sources]
    return (
        "exec(\"for source in sources: exec(compile(source, '<cellblock>', 'exec'))\", "
        f"{{'__name__': 'cellblock', 'sources': {[*sources, 'install()']!r}}})"
    )


def call(function: str, **arguments: Any) -> str:
    """A cell that calls one of the prelude's entry points. Arguments stay literals."""
    return f"__cellblock__.{function}(**{arguments!a})"


def describe_helpers() -> str:
    from cellblock.injected.prelude import tools

    lines = []
    for helper in tools.HELPERS:
        parameters = inspect.signature(helper).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        lines.append(f"{helper.__name__}{bare}: {inspect.getdoc(helper)}")
    return "\n".join(lines)
