"""Does once, before any fork, the work that each kernel would otherwise repeat."""

import importlib
import os
import shutil
import sys
import traceback

from cellblock_gateway import cgroup

HOME = "/tmp/forkserver"


def prepare_environment() -> None:
    """This is what every kernel starts from, so it has nothing of the container's own set-up."""
    for name in [name for name in os.environ if name.startswith("CELLBLOCK_")]:
        del os.environ[name]
    shutil.copytree("/opt/cellblock/matplotlib", f"{HOME}/.cache/matplotlib")
    os.environ.update(
        HOME=HOME,
        USER="sandbox",
        SHELL="/bin/bash",
        PATH=f"/packages/bin:{os.environ['PATH']}",
        PYTHONUSERBASE="/packages",
        PYTHONUTF8="1",
        PIP_USER="1",
        MPLBACKEND="module://matplotlib_inline.backend_inline",
        # OpenBLAS ends its threads before a fork and starts them again when it next needs them.
        OPENBLAS_NUM_THREADS=str(cgroup.cpus()),
        # Arrow's allocator has a thread that would not come back.
        JE_ARROW_MALLOC_CONF="background_thread:false",
    )


def preload(modules: list[str]) -> set[str]:
    """Import `modules`, and return the names of all the packages that came with them."""
    before = set(sys.modules)
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception:
            traceback.print_exc()  # A cell that imports it gets the same error.
    if "matplotlib.pyplot" in sys.modules:
        _draw_once()
    return {name for name in sys.modules.keys() - before if "." not in name}.difference(
        sys.stdlib_module_names
    )


def _draw_once() -> None:
    """The first figure loads the backend, the fonts and the PNG writer."""
    from IPython.core.pylabtools import print_figure

    pyplot = sys.modules["matplotlib.pyplot"]
    pyplot.plot([0, 1])
    print_figure(pyplot.gcf())
    pyplot.close("all")
