"""Sets IPython up for a caller who is not at a keyboard. This file runs in the kernel."""

import asyncio
import builtins
import codeop
import json
import linecache
import os
import re
import sys
import tempfile
import time
import traceback
import types
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cellblock.injected.prelude.tools import HELPERS, run_bash

MACHINERY = re.compile(
    r"^<(cellblock|frozen importlib)|/(ipykernel|cellblock_gateway)/"
    r"|/IPython/core/(interactiveshell|async_helpers|compilerop)"
)
LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3|^<frozen |\.pyx$|\.pxi$")


class CommandFailed(Exception):
    pass


def _shell() -> Any:
    from IPython.core.getipython import get_ipython

    return get_ipython()


def install() -> None:
    shell = _shell()
    names: dict[str, Any] = {helper.__name__: helper for helper in HELPERS}
    names.update(exit=sys.exit, quit=sys.exit)  # IPython's end the kernel.
    shell.push(names, interactive=False)
    refill = shell.init_user_ns  # `%reset` calls this.
    shell.init_user_ns = lambda: (refill(), shell.push(names, interactive=False))
    warnings.filterwarnings("ignore", "To exit: use")
    shell.set_custom_exc((Exception, KeyboardInterrupt, asyncio.CancelledError), _show_error)
    # With this flag, which serves a prompt, every unclosed bracket is just "incomplete input".
    shell.compile.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)
    shell.system = _system
    if pack := getattr(shell.kernel.session, "pack", None):
        shell.kernel.session.pack = lambda part: _packed(pack, part)
    vars(builtins)["__cellblock__"] = types.SimpleNamespace(enter=enter, load=load, bash=bash)


def enter(cwd: str, env: dict[str, str], outbox: str, session: dict[str, str]) -> None:
    """Give the kernel to a session. With no `cwd`, it is a fork, which stays where it is."""
    from IPython.display import publish_display_data

    changed = [name for name, value in env.items() if os.environ.get(name) != value]
    os.environ.update(_session_files(outbox, session), **env)
    time.tzset()
    report = {"has_cwd": not cwd or os.path.isdir(cwd), "is_stale": False}
    if cwd:
        if report["has_cwd"]:
            os.chdir(cwd)
        sys.path.insert(0, os.getcwd())
        sys.path[1:1] = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
        if leave_if_stale := getattr(_shell().kernel, "leave_if_stale", None):
            report["is_stale"] = leave_if_stale(changed)
    publish_display_data({"application/x-cellblock-setup": report})


def _session_files(outbox: str, session: dict[str, str]) -> dict[str, str]:
    if not os.path.isdir(os.path.dirname(outbox)):  # The gateway is on another machine.
        outbox = os.path.join(tempfile.mkdtemp(), "artifacts")
    os.makedirs(outbox, exist_ok=True)
    with open(f"{outbox}.json", "w") as file:
        json.dump(session, file)
    return {"ARTIFACTS": outbox, "PI_SESSION_FILE": file.name}


def load(name: str, source: str) -> None:
    """Run an extension module in the cells' namespace."""
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), _shell().user_ns)


def bash(command: str) -> None:
    if code := run_bash(command):
        raise CommandFailed(f"Command exited with code {code}")


def _packed(pack: Any, part: Any) -> Any:
    """A stock kernel drops a message with a lone surrogate, even the reply that ends its cell."""
    try:
        return pack(part)
    except UnicodeEncodeError as error:  # Its `object` is the whole part, as JSON.
        return re.sub("[\ud800-\udfff]", "\ufffd", error.object).encode()


def _system(command: str) -> None:
    """`!command`. It fails its cell, except in a notebook, which runs as it would in Jupyter."""
    shell = _shell()
    code = shell.user_ns["_exit_code"] = run_bash(shell.var_expand(command, depth=1))
    if code and not shell.kernel.get_parent()["metadata"].get("cellblock", {}).get("notebook"):
        raise CommandFailed(f"Command exited with code {code}")


def _show_error(
    shell: Any, kind: type, error: BaseException, frames: Any, tb_offset: Any = None
) -> None:
    if isinstance(error, CommandFailed):
        text = str(error)
    else:
        summary = traceback.TracebackException(kind, error, frames)
        _shorten(summary)
        text = "".join(summary.format()).rstrip("\n")
    # Python's own format, with each cell under the name that IPython gives it.
    text = re.sub(r'File "([^"\n]+)"', lambda file: _cell_name(shell, file[1]) or file[0], text)
    sys.last_type, sys.last_value, sys.last_traceback = kind, error, frames
    try:
        message = str(error)
    except Exception:  # If this handler raised, IPython would never call it again.
        message = "<exception str() failed>"
    shell._showtraceback(kind, message, text.split("\n"))


def _cell_name(shell: Any, filename: str) -> str:
    return " ".join(shell.compile.format_code_name(filename) or ())


def _shorten(summary: Any) -> None:
    """Keep the frames of the user's code, and the one where the error was raised."""
    frames = [frame for frame in summary.stack if not MACHINERY.search(frame.filename)]
    summary.stack[:] = [f for f in frames[:-1] if not LIBRARY.search(f.filename)] + frames[-1:]
    for other in (
        summary.__cause__,
        summary.__context__,
        *(getattr(summary, "exceptions", None) or ()),
    ):
        if other is not None:
            _shorten(other)
