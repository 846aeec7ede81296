"""The variables that all sandboxed code starts with."""

import os

from cellblock_gateway.system import cgroup


def prepare() -> None:
    """Change this process's, so that it has nothing of the container's own set-up."""
    for name in [name for name in os.environ if name.startswith("CELLBLOCK_")]:
        del os.environ[name]
    os.environ.update(
        USER="user",
        SHELL="/bin/bash",
        PATH=f"/packages/bin:{os.environ['PATH']}",
        PYTHONUSERBASE="/packages",  # pip turns to it, since the system's packages are read-only.
        PYTHONUTF8="1",
        MPLBACKEND="module://matplotlib_inline.backend_inline",
        # OpenBLAS ends its threads before a fork and starts them again when it next needs them.
        OPENBLAS_NUM_THREADS=str(cgroup.cpus()),
        # Arrow's allocator has a thread that would not come back.
        JE_ARROW_MALLOC_CONF="background_thread:false",
    )
