"""Finalizers that would delete files which two sessions now share."""

import weakref
from functools import partial

_REMOVERS = {"rmtree", "_rmtree", "unlink", "rmdir", "removedirs"}


def disarm_file_removers() -> None:
    """Called as a session forks, so that neither side deletes the other's files by dropping a
    `TemporaryDirectory` or its like. An explicit `cleanup()` still deletes them.

    Other finalizers have to stay: some evict an `id` from a cache. `atexit` needs no care, since
    a kernel ends without running it.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        registered = finalizer.peek()
        if registered and _removes_files(registered[1]):
            finalizer.detach()


def _removes_files(function: object) -> bool:
    """Going by its name, and by the names that its own code uses."""
    while isinstance(function, partial):
        function = function.func
    names = {getattr(function, "__name__", None), getattr(function, "__module__", None)}
    names.update(getattr(getattr(function, "__code__", None), "co_names", ()))
    is_os_remove = "remove" in names and not names.isdisjoint({"os", "posix"})
    return is_os_remove or not names.isdisjoint(_REMOVERS)
