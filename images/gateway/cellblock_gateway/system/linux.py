"""The system calls that Python's standard library lacks."""

import ctypes
import errno
import os
import struct

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36

LANDLOCK_READ_DIR = 1 << 3
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_FILE_RIGHTS_SINCE_ABI = {9: 17, 5: 16, 3: 15, 2: 14}
_SCOPES_SINCE_ABI = 6

_MADV_POPULATE_WRITE = 23
_PR_SET_SECCOMP, _FILTER_MODE = 22, 2
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x50000 | errno.EPERM
# The architecture and the number of prlimit64 on x86-64, x32, i386, arm64 and arm.
_PRLIMIT = (
    *((0xC000003E, 302), (0xC000003E, 0x40000000 | 302), (0x40000003, 340)),
    *((0xC00000B7, 261), (0x40000028, 369)),
)

_libc = ctypes.CDLL(None, use_errno=True)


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


def drop_capabilities() -> None:
    version_3 = 0x20080522
    _call("capset", struct.pack("Ii", version_3, 0), bytes(24))


def forbid_limiting_others() -> None:
    """A limit of no CPU time kills a process as surely as a signal, and Landlock allows it."""
    program = []  # An operation, the steps to skip if it is true and if it is false, an operand.
    for architecture, number in _PRLIMIT:
        program += [
            *((_LOAD, 0, 0, 4), (_IF_EQUAL, 0, 9, architecture)),
            *((_LOAD, 0, 0, 0), (_IF_EQUAL, 0, 7, number)),
            *((_LOAD, 0, 0, 16), (_IF_EQUAL, 5, 0, 0)),  # Pid 0 is the caller.
            *((_LOAD, 0, 0, 32), (_IF_EQUAL, 0, 2, 0)),  # With no new limit, it only reads.
            *((_LOAD, 0, 0, 36), (_IF_EQUAL, 1, 0, 0)),
            (_RETURN, 0, 0, _FAIL),
        ]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    _call(
        "prctl",
        _PR_SET_SECCOMP,
        _FILTER_MODE,
        struct.pack("HP", len(program), ctypes.addressof(code)),
    )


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
