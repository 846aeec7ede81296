"""IPython's shell, adjusted to keep no output and to spend little time on a cell."""

import asyncio
import os
import re
import sys
import traceback
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from ipykernel.compiler import XCachingCompiler
from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.autocall import IPyAutocall
from IPython.core.error import UsageError
from IPython.core.macro import Macro
from IPython.external.pickleshare import PickleShareDB
from traitlets import Type

from cellblock_gateway.kernel import pictures, streams

_FIRST_WORD = re.compile(r"[A-Za-z_]\w*|#")
# All that IPython's own syntax, or a pasted prompt, could look like.
_MAYBE_IPYTHON = re.compile(
    r"^[^\S\n]*(?:[%!?,;/>]|\.\.\.|In \[)|=[^\S\n]*[%!]|\?[^\S\n]*$"
    r"|[\r\f\v\x1c-\x1e\x85\u2028\u2029]",
    re.MULTILINE,
)
# `%run` and `%%capture` run code with these, which show its error and return as if all is well.
_SWALLOWERS = {"safe_execfile", "safe_run_module", "capture"}


class ValueHook(ZMQShellDisplayHook):
    """Keeps `_`, `__` and `___`, and lets every older value go."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.do_full_cache = 0

    def log_output(self, format_dict: dict[str, Any]) -> None:
        """Keep nothing. IPython's own would hold on to the text of every value."""

    def finish_displayhook(self: Any) -> None:
        """Send the value, even if the cell has closed or broken its standard streams."""
        streams.mend(self.session.pipes)
        super().finish_displayhook()


class Compiler(XCachingCompiler):
    """Compiles cells as ipykernel does, and keeps their source for tracebacks."""

    def get_code_name(self, raw_code: str, code: str, number: int) -> str:
        """ipykernel names a cell by hashing it in Python, which for the prelude would add a sixth
        to a kernel's start. Only the controller's set-up is silent, and nobody sees its name."""
        if Shell.instance().get_parent().get("content", {}).get("silent"):
            return "<cellblock>"
        return str(super().get_code_name(raw_code, code, number))


class Shell(ZMQInteractiveShell):
    """The one shell of a kernel, which `get_ipython()` returns."""

    displayhook_class = Type(ValueHook)
    swallowed_an_error = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"compiler_class": Compiler})
        # ipykernel's application loads this extension, and here there is no application.
        self.magics_manager.register_lazy("store", "storemagic")
        self._stock_transformers = self._transformers()
        pictures.add_pngs(self)

    @cached_property
    def db(self) -> Any:
        """`%cd` and `%store` write here. IPython's is in the fork server's home, out of reach."""
        return PickleShareDB("~/.ipython/db")

    def transform_cell(self, raw_cell: str) -> str:
        """Tokenising a cell takes longer than running most, so plain Python is left as it is."""
        if self.is_plain_python(raw_cell):
            return raw_cell if raw_cell.endswith("\n") else raw_cell + "\n"
        return str(super().transform_cell(raw_cell))

    def is_plain_python(self, raw_cell: str) -> bool:
        """True only if IPython's transforms are sure to leave the cell as it is."""
        first = _FIRST_WORD.match(raw_cell)
        return bool(
            first
            and not _MAYBE_IPYTHON.search(raw_cell)
            and first[0] not in self.magics_manager.magics["line"]
            and first[0] not in self.magics_manager.lazy_magics
            and not isinstance(self.user_ns.get(first[0]), Macro | IPyAutocall)
            and not self.autocall
            and self._transformers() == self._stock_transformers
        )

    def _transformers(self) -> list[object]:
        own = self.input_transformer_manager
        lists = (own.cleanup_transforms, own.line_transforms, own.token_transformers)
        return [
            transformer for each in (*lists, self.input_transformers_post) for transformer in each
        ]

    def end_idle_threads(self) -> None:
        """`%%bash` and its like keep a thread for next time, and start one if there is none."""
        scripts = self.magics_manager.registry.get("ScriptMagics")
        if not (loop := getattr(scripts, "event_loop", None)) or asyncio.all_tasks(loop):
            return
        # With `--bg`, a variable may still need that thread to read the script's output.
        if not any(type(value).__name__ == "_AsyncIOProxy" for value in [*self.user_ns.values()]):
            scripts.stop_event_loop()

    def _showtraceback(self, etype: Any, evalue: Any, stb: Any) -> None:
        streams.mend(self.kernel.session.pipes)
        self.swallowed_an_error |= any(
            frame.f_code.co_name in _SWALLOWERS and "/IPython/" in frame.f_code.co_filename
            for frame, _ in traceback.walk_stack(sys._getframe())
        )
        super()._showtraceback(etype, evalue, stb)

    def enable_gui(self, gui: Any = None) -> None:
        """`%matplotlib inline` calls this. ipykernel's own needs an application object."""
        if gui not in (None, "inline"):
            raise UsageError(f"There is no display for {gui}. Use `%matplotlib inline`.")

    def init_environment(self) -> None:
        """Tell child processes that there is no terminal, so that none uses colour or a pager."""
        os.environ.update(TERM="dumb", PAGER="cat", GIT_PAGER="cat")

    def _tee(self, channel: str) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # IPython would keep a copy of all that is printed.

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


# Libraries, plotly among them, recognise Jupyter by the name of its shell's class.
Shell.__name__, Shell.__module__ = ZMQInteractiveShell.__name__, ZMQInteractiveShell.__module__
