"""The system calls that Python's standard library lacks."""

import ctypes
import errno
import mmap
import os
import struct
from contextlib import suppress
from typing import NamedTuple

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36

LANDLOCK_READ_DIR = 1 << 3
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_FILE_RIGHTS_SINCE_ABI = {9: 17, 5: 16, 3: 15, 2: 14}
_SCOPES_SINCE_ABI = 6

_MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
# Offsets in `struct seccomp_data`. Arguments take 8 bytes each, from 16, and a load takes 4.
_CALL_NUMBER, _ARCHITECTURE = 0, 4
_PID_ARGUMENT, _NEW_LIMIT_LOW_HALF, _NEW_LIMIT_HIGH_HALF = 16, 32, 36
_ALLOW, _FAIL = 0x7FFF0000, 0x50000 | errno.EPERM
# The architecture and the number of prlimit64 on x86-64, x32, i386, arm64 and arm.
_PRLIMIT = (
    *((0xC000003E, 302), (0xC000003E, 0x40000000 | 302), (0x40000003, 340)),
    *((0xC00000B7, 261), (0x40000028, 369)),
)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long


class _Step(NamedTuple):
    """An instruction of a seccomp filter, in classic BPF."""

    operation: int
    operand: int
    skip_if_true: int = 0
    skip_if_false: int = 0

    def pack(self) -> bytes:
        skips = (self.skip_if_true, self.skip_if_false)
        return struct.pack("HBBI", self.operation, *skips, self.operand)


def _call(function: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def prefault(address: int, size: int) -> None:
    """As if each of these pages were written. It does nothing to a gap, or before Linux 5.14."""
    _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


def copy_pipe(reader: int, writer: int, most: int) -> None:
    """Copy the bytes that wait in one pipe into another, and leave them unread."""
    with suppress(BlockingIOError):  # There are none.
        _call("tee", reader, writer, most, os.SPLICE_F_NONBLOCK)


def map_over(address: int, size: int, descriptor: int) -> None:
    """Put a shared, writable mapping of this file in the place of what is at `address`."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _call("mmap", address, size, protection, flags, descriptor, 0)


def drop_capabilities() -> None:
    version_3 = 0x20080522
    _call("capset", struct.pack("Ii", version_3, 0), bytes(24))


def forbid_limiting_others() -> None:
    """A limit of no CPU time kills a process as surely as a signal, and Landlock allows it."""
    program = [step for pair in _PRLIMIT for step in _refuse_prlimit_of_others(*pair)]
    program.append(_Step(_RETURN, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(step.pack() for step in program))
    _call(
        "prctl",
        _PR_SET_SECCOMP,
        _FILTER_MODE,
        struct.pack("HP", len(program), ctypes.addressof(code)),
    )


def _refuse_prlimit_of_others(architecture: int, prlimit: int) -> list[_Step]:
    """Steps that fail such a call, and send any other on to whatever follows them."""
    exemptions = [  # Where to look, the value to compare, and whether being equal exempts the call.
        (_ARCHITECTURE, architecture, False),
        (_CALL_NUMBER, prlimit, False),
        (_PID_ARGUMENT, 0, True),  # Pid 0 is the caller.
    ]
    # With a null pointer for the new limit, the call only reads.
    steps = [
        _Step(_LOAD, _NEW_LIMIT_LOW_HALF),
        _Step(_IF_EQUAL, 0, skip_if_false=2),  # To the failure.
        _Step(_LOAD, _NEW_LIMIT_HIGH_HALF),
        _Step(_IF_EQUAL, 0, skip_if_true=1),  # Past it.
        _Step(_RETURN, _FAIL),
    ]
    for offset, value, exempts_if_equal in reversed(exemptions):
        if exempts_if_equal:
            jump = _Step(_IF_EQUAL, value, skip_if_true=len(steps))
        else:
            jump = _Step(_IF_EQUAL, value, skip_if_false=len(steps))
        steps = [_Step(_LOAD, offset), jump, *steps]
    return steps


def landlock_abi() -> int:
    """The version of Landlock on this host, or 0."""
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def landlock(folders: dict[str, int]) -> None:
    """Confine this process to `folders`, each mapped to the rights that it is *not* given.

    It also loses the means to signal, trace or inspect any process but its own descendants.
    """
    abi = landlock_abi()
    if abi < 2:  # Version 1 would forbid moving a file from one folder to another.
        return
    rights = (1 << next(n for since, n in _FILE_RIGHTS_SINCE_ABI.items() if abi >= since)) - 1
    signals_and_abstract_sockets = 0b11 if abi >= _SCOPES_SINCE_ABI else 0
    attributes = struct.pack("QQQ", rights, 0, signals_and_abstract_sockets)
    ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path, withheld in folders.items():
        folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & ~withheld, folder), 0)
        os.close(folder)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
