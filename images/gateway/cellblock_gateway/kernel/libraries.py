"""Corrects the few libraries that would misjudge this kernel, as each is imported.

It is installed before anything is preloaded, so a library is the same whoever imports it.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def _draw_bars_as_text(notebook: Any) -> None:
    """Nothing here draws a widget. Without `IProgress`, `tqdm.auto` falls back to text quietly."""
    text = importlib.import_module("tqdm.std")
    notebook.tqdm = notebook.tqdm_notebook = text.tqdm
    del notebook.IProgress


def _print_to_the_console(console: Any) -> None:
    """In Jupyter, rich shows its progress bars and live displays only as widgets."""
    console._is_jupyter = lambda: False


def _start_workers_plainly(util: Any) -> None:
    """Workers would inherit the supervisor's `-I`, and ignore every PYTHON* variable."""
    util._args_from_interpreter_flags = list


CORRECTIONS: dict[str, Callable[[Any], None]] = {
    "multiprocessing.util": _start_workers_plainly,
    "rich.console": _print_to_the_console,
    "tqdm.notebook": _draw_bars_as_text,
}


class Corrector:
    """An import finder that runs a module's correction right after the module itself."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Python's usual spec, with the correction added. None for any other module."""
        if name not in CORRECTIONS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_correct(module: Any) -> None:
                execute(module)
                CORRECTIONS[name](module)

            spec.loader.exec_module = execute_and_correct  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, Corrector())
    for name in CORRECTIONS.keys() & sys.modules.keys():
        CORRECTIONS[name](sys.modules[name])
