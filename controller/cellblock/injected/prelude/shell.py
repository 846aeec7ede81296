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
    from cellblock.injected.prelude.imports import ImportedModules, is_library
    from cellblock.injected.prelude.loops import allow_nested_loops
    from cellblock.injected.prelude.tools import HELPERS, run_bash

MACHINERY = (
    r"^<(cellblock|frozen importlib)|/(ipykernel|cellblock_gateway)/"
    r"|/IPython/core/(interactiveshell|async_helpers|compilerop)"
)
SCRIPT = "__cell__.py"  # What `__file__` and `sys.argv` name. There is no such file.
# What a session's namespace starts with, and has again after `%reset`.
first_names: dict[str, Any] = {}


class CommandFailed(Exception):
    """A `bash` call's command ended with an exit code other than 0."""


def _shell() -> Any:
    from IPython.core.getipython import get_ipython

    return get_ipython()


def install() -> None:
    shell = _shell()
    first_names.update({helper.__name__: helper for helper in HELPERS})
    first_names.update(exit=sys.exit, quit=sys.exit)  # IPython's end the kernel.
    shell.push(first_names, interactive=False)
    refill = shell.init_user_ns  # `%reset` calls this.
    shell.init_user_ns = lambda: (refill(), shell.push(first_names, interactive=False))
    _exit_as_a_script_does(shell)
    _hide_the_file_from_libraries(shell.user_module)
    sys.argv = [SCRIPT]
    allow_nested_loops(shell)
    ImportedModules(shell).watch()
    # Into a pipe, a child Python holds its output back, and a timeout would kill it with that.
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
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
        first_names["__file__"] = _shell().user_ns["__file__"] = os.path.abspath(SCRIPT)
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
    try:
        code = run_bash(command)
    except KeyboardInterrupt:
        raise CommandFailed("Command was stopped") from None
    if code:
        raise CommandFailed(f"Command exited with code {code}")


def _exit_as_a_script_does(shell: Any) -> None:
    """`sys.exit` ends its cell, and a clean exit is a success. In a notebook it is an error, as in
    Jupyter, since its author meant the later cells not to run."""
    show = shell.showtraceback

    def is_clean(error: object) -> bool:
        if not isinstance(error, SystemExit) or _is_in_a_notebook(shell):
            return False
        return error.code is None or (isinstance(error.code, int) and error.code == 0)

    def show_unless_clean(*arguments: Any, **options: Any) -> None:
        error = sys.exc_info()[1]
        if not (isinstance(error, SystemExit) and options.get("exception_only")):
            show(*arguments, **options)
        elif not is_clean(error):
            shell._showtraceback(SystemExit, error, [f"SystemExit: {error}"])

    def forgive(result: Any) -> None:
        if result and is_clean(result.error_in_exec):
            result.error_in_exec = None

    shell.showtraceback = show_unless_clean
    shell.events.register("post_run_cell", forgive)
    warnings.filterwarnings("ignore", "To exit: use")


def _hide_the_file_from_libraries(main: Any) -> None:
    """Cells see `__file__`. Were it on `__main__` too, multiprocessing would try to run it."""

    class Main(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name == "__file__":
                raise AttributeError(name)
            return super().__getattribute__(name)

        def __dir__(self) -> list[str]:
            return [name for name in vars(self) if name != "__file__"]

    main.__class__ = Main


def _is_in_a_notebook(shell: Any) -> bool:
    return bool(shell.kernel.get_parent()["metadata"].get("cellblock", {}).get("notebook"))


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
    if code and not _is_in_a_notebook(shell):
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
    """Keep the frames of the user's code, and the one where the error was raised, unless that is
    in a library which a helper called."""
    shown: list[Any] = []
    innermost: list[Any] = []
    is_in_a_helper = False
    for frame in summary.stack:
        if re.search(MACHINERY, frame.filename):
            is_in_a_helper |= frame.filename == "<cellblock>"
        elif not is_library(frame.filename):
            shown.append(frame)
            innermost, is_in_a_helper = [], False
        elif not is_in_a_helper:
            innermost = [frame]
    summary.stack[:] = shown + innermost
    for other in (
        summary.__cause__,
        summary.__context__,
        *(getattr(summary, "exceptions", None) or ()),
    ):
        if other is not None:
            _shorten(other)
