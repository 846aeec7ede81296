"""Finds what a fork would break, or would keep open behind the kernel's back."""

import fcntl
import functools
import mmap
import os
import re
import stat
import sys
import threading
from collections.abc import Collection, Iterator

from cellblock_gateway.system import process_tags

# Libraries that start their thread pools anew after a fork, or have none that lingers.
_FORK_SAFE = re.compile(
    r"/(numpy|scipy|pandas|pyarrow|matplotlib|contourpy|PIL|pillow|zmq|pyzmq)(\.libs)?/"
    r"|/lib-dynload/|/lib(c|stdc\+\+|gcc_s|crypto|ssl|sqlite3|lzma|zstd)\.so"
)
_STATELESS_DEVICES = {"/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"}


class Unforkable(Exception):
    """The message lists what is in the way."""


OpenFiles = dict[int, tuple[os.stat_result, int]]  # For each descriptor, its file and offset.


def check(own: Collection[int]) -> None:
    obstacles = [*_threads(), *_processes(), *_descriptors(own), *_shared_memory()]
    if obstacles:
        raise Unforkable("the kernel holds " + ", ".join(list(dict.fromkeys(obstacles))[:8]))


def files_being_read() -> OpenFiles:
    return {
        descriptor: (status, os.lseek(descriptor, 0, os.SEEK_CUR))
        for descriptor, _, status in _open_descriptors()
        if _is_file(status) and _is_read_only(descriptor)
    }


def reopen(files: OpenFiles) -> None:
    """In a fork, give each file an offset, and so a lock state, that no other process shares."""
    for descriptor, _, status in _open_descriptors():
        # A library may have closed some as it was forked, as matplotlib does with fonts.
        if descriptor in files and os.path.samestat(status, files[descriptor][0]):
            fresh = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(fresh, files[descriptor][1], os.SEEK_SET)
            os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(fresh)


def _threads() -> Iterator[str]:
    python_threads = [t for t in threading.enumerate() if t is not threading.current_thread()]
    for thread in python_threads:
        if type(thread).__module__ != "tqdm._monitor":  # It only redraws bars, and is not missed.
            yield f"a running thread ({thread.name})"
    if len(os.listdir("/proc/self/task")) > 1 + len(python_threads):
        # Native threads have no names to go by, so any library that can start one is suspect.
        for path in {path for mode, path in _mappings() if "x" in mode and ".so" in path}:
            if not _FORK_SAFE.search(path) and _starts_threads(path):
                library = path.rpartition("-packages/")[2].lstrip("/").partition("/")[0]
                yield f"threads that may belong to {library if '-packages/' in path else path}"


@functools.cache
def _starts_threads(library: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            return code.find(b"pthread_create\0") >= 0
    except (OSError, ValueError):
        return True


def _processes() -> Iterator[str]:
    # Just after a restore, the parent is a go-between with this tag that has yet to finish exiting.
    own, not_children = process_tags.of(os.getpid()), (os.getpid(), os.getppid())
    for pid, tag in process_tags.processes():
        if tag == own and pid not in not_children and process_tags.status(pid):
            yield f"a child process (pid {pid})"


def _descriptors(own: Collection[int]) -> Iterator[str]:
    for descriptor, target, status in _open_descriptors():
        if descriptor in own or target in _STATELESS_DEVICES:
            continue
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            yield "a socket" if stat.S_ISSOCK(status.st_mode) else "a pipe"
        elif not _is_file(status) or not target.startswith("/"):
            yield f"an open {target}"
        elif not _is_read_only(descriptor):
            yield f"a file open for writing ({target})"
        elif _is_locked(descriptor):
            yield f"a lock on {target}"


def _open_descriptors() -> Iterator[tuple[int, str, os.stat_result]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            target = os.readlink(f"/proc/self/fd/{descriptor}")
        except FileNotFoundError:
            continue  # It was the listing's own.
        yield descriptor, target, os.fstat(descriptor)


def _is_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)


def _is_read_only(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY


def _is_locked(descriptor: int) -> bool:
    with open(f"/proc/self/fdinfo/{descriptor}") as info:
        return "\nlock:" in info.read()


def _shared_memory() -> Iterator[str]:
    shared = [path for mode, path in _mappings() if mode[1] == "w" and mode[3] == "s"]
    # tqdm keeps one for good, and holds it only while it draws a bar.
    tqdm_lock = getattr(
        getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None), "mp_lock", None
    )
    if sum("/sem." in path for path in shared) > (tqdm_lock is not None):
        yield "a lock between processes"
    yield from (f"shared memory ({path})" for path in shared if "/sem." not in path)


def _mappings() -> list[tuple[str, str]]:
    with open("/proc/self/maps", errors="replace") as maps:
        return re.findall(r"^\S+ (..x.|...s) \S+ \S+ \S+ *(.*)$", maps.read(), re.MULTILINE)
