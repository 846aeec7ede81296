"""Does once, before any fork, the work that each kernel would otherwise repeat."""

import gc
import importlib
import io
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from cellblock_gateway.forkserver import folders
from cellblock_gateway.kernel import forksafety
from cellblock_gateway.system import environment

HOME = "/private/forkserver"  # Not that of sessions, or one could change what is preloaded.


def prepare_environment() -> None:
    """This is what every kernel starts from."""
    environment.prepare()
    folders.furnish_home(HOME)
    folders.furnish_home(folders.HOME)
    os.environ["HOME"] = HOME


class Preloader:
    """Works in steps, so that a call which is waiting for the very first kernel need not wait for
    libraries that it may never import."""

    def __init__(self, modules: list[str]) -> None:
        self.steps: deque[Callable[[], object]] = deque(
            [*(partial(importlib.import_module, name) for name in modules), _warm_up]
        )
        self._before = set(sys.modules)
        self._settle()

    def step(self, meanwhile: Callable[[], None]) -> None:
        """A step can take seconds, so `meanwhile` is called before each module that it imports."""
        from cellblock_gateway.kernel.shell import Shell

        finder: Any = SimpleNamespace(find_spec=lambda *_: meanwhile())  # It finds nothing.
        sys.meta_path.insert(0, finder)
        try:
            # As in a cell, `get_ipython` is a builtin. pandas picks its display options by that.
            with Shell.instance().builtin_trap:
                self.steps.popleft()()
        except Exception:
            traceback.print_exc()  # A cell that imports it gets the same error.
        sys.meta_path.remove(finder)
        self._settle()

    def _settle(self) -> None:
        new = {name for name in sys.modules.keys() - self._before if "." not in name}
        self.packages = new - sys.stdlib_module_names
        self.open_files = forksafety.files_being_read()
        gc.freeze()  # Or each kernel's collector would write to, and so copy, the shared pages.


def _warm_up() -> None:
    """Load what IPython and matplotlib leave until their first cell and their first figure."""
    for name in ("bdb", "IPython.core.logger", "IPython.display"):
        importlib.import_module(name)
    # Not through pyplot, which would settle on a backend before a cell could choose one.
    if figures := sys.modules.get("matplotlib.figure"):
        figure = figures.Figure()
        figure.subplots().plot([0, 1])
        figure.savefig(io.BytesIO(), format="png")
