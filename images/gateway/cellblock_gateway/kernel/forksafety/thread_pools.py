"""Ends the idle thread pools of native libraries, in the ways that each library offers."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

_OPENMP_PAUSE_SOFT = 1
# Pools that start again by themselves when they are next needed: a pattern for the library's path,
# then the function that ends its pool, and that function's arguments.
_ENDERS = (
    (re.compile(r"/libgomp[^/]*$"), "omp_pause_resource_all", (_OPENMP_PAUSE_SOFT,)),
    (re.compile(r"/lib[^/]*openblas[^/]*$"), "blas_thread_shutdown_", ()),
)
# DuckDB's settings, each with the value at which only the caller's thread is left.
_DUCKDB_THREADS = {"threads": 1, "async_threads": 0}


def end_in_library(library: str) -> bool:
    """True if this is OpenMP or OpenBLAS, and now has no threads."""
    for pattern, function, arguments in _ENDERS:
        if pattern.search(library):
            with suppress(OSError, AttributeError):  # It was deleted, or is too old.
                return bool(ctypes.CDLL(library, os.RTLD_NOLOAD)[function](*arguments) == 0)
    return False


def end_opencv() -> None:
    opencv = sys.modules.get("cv2")
    if opencv and hasattr(opencv, "setNumThreads"):
        count = opencv.getNumThreads()
        opencv.setNumThreads(1)  # This joins them. Raising the number starts none until needed.
        opencv.setNumThreads(count)


def pause_duckdb(variables: Iterable[object], afterwards: ExitStack) -> None:
    """Each database has a pool, and DuckDB has no list of them. One that is neither the default
    nor a variable of the session keeps its threads, which are then an obstacle."""
    duckdb: Any = sys.modules.get("duckdb")
    if not hasattr(duckdb, "default_connection"):
        return
    kind = duckdb.DuckDBPyConnection
    connections: list[Any] = [value for value in variables if type(value) is kind]
    for connection in [duckdb.default_connection(), *connections]:
        with suppress(duckdb.Error):  # It is closed or locked, or is too old for the last setting.
            # A statement on the connection itself would discard a result that is being read.
            cursor = afterwards.enter_context(connection.cursor())
            for setting, fewest in _DUCKDB_THREADS.items():
                (count,) = cursor.execute(f"select current_setting('{setting}')").fetchall()[0]
                if count > fewest:
                    cursor.execute(f"set {setting} = {fewest}")
                    afterwards.callback(_resume_duckdb, cursor, setting, count)


def _resume_duckdb(cursor: Any, setting: str, count: int) -> None:
    with suppress(Exception):  # With no room for more threads, it still works with one.
        cursor.execute(f"set {setting} = {count}")
