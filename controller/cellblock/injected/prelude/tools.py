"""The helpers in every kernel's namespace. This file runs in the kernel."""

import codecs
import errno
import fnmatch
import io
import itertools
import os
import re
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Optional, Union

AnyPath = Union[str, "os.PathLike[str]"]
UNSEARCHED = {".git", ".venv", "venv", "node_modules", "__pycache__"}


class Text(str):
    """As a cell's value, this shows as it reads, not as a quoted string."""

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self)


class Completed(subprocess.CompletedProcess):  # type: ignore[type-arg]
    """What `run` returns: `stdout`, `stderr` and `returncode`."""

    def __repr__(self) -> str:
        return f"<exit code {self.returncode}>"


def status(op: str, **details: Any) -> None:
    """Emit a status event of your own."""
    from IPython.display import publish_display_data

    publish_display_data({"application/x-xcsh-status": {"op": op, **details}})


def run(
    command: str,
    cwd: Optional[AnyPath] = None,
    timeout: Optional[float] = None,
    check: bool = False,
    quiet: bool = False,
) -> Completed:
    """Run bash and print its output. Gives .stdout, .stderr and .returncode."""
    said: dict[str, list[str]] = {"stdout": [], "stderr": []}

    def hear(stream: str, text: str) -> None:
        said[stream].append(text)
        if not quiet:
            getattr(sys, stream).write(text)

    code = run_bash(command, hear, cwd, timeout)
    status("run", command=command, returncode=code)
    done = Completed(command, code, "".join(said["stdout"]), "".join(said["stderr"]))
    if check:
        done.check_returncode()
    if code and not quiet:
        print(f"Command exited with code {code}", file=sys.stderr)
    return done


def read(path: AnyPath, offset: int = 1, limit: Optional[int] = None) -> str:
    """A file's text: `limit` lines from line `offset`."""
    if offset < 1:
        raise ValueError("offset counts lines from 1")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = "".join(
            itertools.islice(file, offset - 1, None if limit is None else offset - 1 + limit)
        )
    status("read", path=str(path), chars=len(text))
    return Text(text)


def write(path: AnyPath, content: Union[str, bytes]) -> None:
    """Write a file, and the folders above it."""
    data = content.encode() if isinstance(content, str) else memoryview(content).tobytes()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    _save(path, data)
    status("write", path=str(path), bytes=len(data))
    print(f"Wrote {len(data)} bytes to {path}")


def find(pattern: str = "*", path: AnyPath = ".") -> list[str]:
    """The files under `path` whose name, or path from there, matches a glob."""
    found = _files(pattern, path)
    status("find", pattern=pattern, path=str(path), count=len(found))
    return found


def grep(
    pattern: str, path: AnyPath = ".", glob: str = "*", ignore_case: bool = False
) -> list[str]:
    """Lines that match a regex, as `path:line:text`, in a file or under a folder."""
    wanted, found = re.compile(pattern, re.IGNORECASE if ignore_case else 0), []
    for name in [str(path)] if os.path.isfile(path) else _files(glob, path):
        with open(name, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    break  # It is no text file.
                if wanted.search(line):
                    found.append(f"{name}:{number}:" + line.rstrip("\n"))
    status("grep", pattern=pattern, path=str(path), count=len(found))
    return found


def replace(path: AnyPath, old: str, new: str, regex: bool = False) -> int:
    """Replace every `old` in a file, and give the count. It is an error if there is none."""
    if not old:
        raise ValueError("old is empty")
    data = Path(path).read_bytes()
    encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"  # It keeps its form.
    text = data.decode(encoding, "surrogateescape")
    uses_crlf = 0 < text.count("\r\n") == text.count("\n") and "\r" not in old + new
    if uses_crlf:  # `read` showed it with plain newlines.
        text = text.replace("\r\n", "\n")
    text, count = re.subn(old, new, text) if regex else (text.replace(old, new), text.count(old))
    if not count:
        raise ValueError(f"{old!r} is not in {path}")
    if uses_crlf:
        text = text.replace("\n", "\r\n")
    _save(path, text.encode(encoding, "surrogateescape"))
    status("replace", path=str(path), count=count)
    print(f"Replaced {count} in {path}")
    return count


def env(name: Optional[str] = None, value: Optional[str] = None) -> Any:
    """All environment variables, or one; with a value, set it."""
    if name is not None and value is not None:
        os.environ[name] = value
    status("env", name=name, action="get" if value is None else "set")
    return dict(sorted(os.environ.items())) if name is None else os.environ.get(name)


HELPERS: list[Callable[..., Any]] = [run, read, write, find, grep, replace, env, status]


def _save(path: AnyPath, data: bytes) -> None:
    """Write a file by way of a draft beside it, so that a full disk leaves the old content."""
    if os.path.isfile(path) or not os.path.exists(path):  # It is no device or pipe.
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            draft.write_bytes(data)
            if not target.exists():
                return os.replace(draft, target)
            if target.stat().st_nlink == 1 and os.access(target, os.W_OK):
                shutil.copymode(target, draft)
                return os.replace(draft, target)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY):
                raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            with suppress(OSError):
                draft.unlink()
    # It cannot be replaced, being a mount or a hard link, say. Or this raises the right error.
    Path(path).write_bytes(data)
    return None


def _files(pattern: str, top: AnyPath) -> list[str]:
    os.scandir(top).close()  # os.walk says nothing of a missing folder.
    found = []
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = set(subfolders) - UNSEARCHED
        for path in (os.path.join(folder, name) for name in names):
            spelled = os.path.relpath(path, top) if "/" in pattern else os.path.basename(path)
            globs = (pattern, pattern.replace("**/", ""))
            if any(fnmatch.fnmatchcase(spelled, glob) for glob in globs) and os.path.isfile(path):
                found.append(os.path.normpath(path))
    return sorted(found)


def run_bash(
    command: str,
    hear: Optional[Callable[[str, str], object]] = None,
    cwd: Optional[AnyPath] = None,
    timeout: Optional[float] = None,
) -> int:
    """Without `hear`, the output goes where the cell's own does."""
    sys.stdout.flush()
    sys.stderr.flush()
    if hear is None and not isinstance(sys.stdout, io.TextIOWrapper):
        # A stock kernel's capture of descriptors may arrive after the cell has ended.
        hear = lambda stream, text: getattr(sys, stream).write(text)  # noqa: E731
    pipe = subprocess.PIPE if hear else None
    with subprocess.Popen(
        ["bash", "-c", command],
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        start_new_session=True,
    ) as process:
        try:
            if hear:
                _listen(process, hear, timeout)
            code = process.wait()
        except BaseException:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return code if code >= 0 else 128 - code


def _listen(process: Any, hear: Callable[[str, str], object], timeout: Optional[float]) -> None:
    began = time.monotonic()
    with selectors.DefaultSelector() as selector:
        for stream in ("stdout", "stderr"):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(getattr(process, stream), selectors.EVENT_READ, (stream, decoder))
        while True:
            # Something that it left in the background may hold the pipes open for ever.
            has_ended = process.poll() is not None
            for key, _ in selector.select(
                0 if has_ended else 0.02 if selector.get_map() else 0.001
            ):
                data = os.read(key.fd, 1 << 20)
                hear(key.data[0], key.data[1].decode(data, not data))
                if not data:
                    selector.unregister(key.fileobj)
            if has_ended:
                return
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(process.args[-1], timeout)
