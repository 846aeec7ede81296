"""Says when the file of an imported module has changed. This file runs in the kernel."""

import importlib.util
import itertools
import os
import re
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any


def is_library(path: str) -> bool:
    folders = ("/site-packages/", "/dist-packages/", "/lib/python3", "<frozen ")
    return any(folder in path for folder in folders) or path.endswith((".pyx", ".pxi"))


class Source:
    """A module's file as it was when it was imported."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.has_changed = self.was_reported = False
        self._stamp = self._read_stamp()
        self._digest = self._read_digest()

    def refresh(self) -> None:
        """It takes one `stat`, unless the file has been written to."""
        stamp = self._read_stamp()
        if stamp != self._stamp:
            self._stamp, self.was_reported = stamp, False
            self.has_changed = self._read_digest() != self._digest

    def _read_stamp(self) -> tuple[int, int, int]:
        status = os.stat(self.path)
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size

    def _read_digest(self) -> int:
        with open(self.path, "rb") as file:
            return hash(file.read())


class ImportedModules:
    """The modules that a session has imported from its own files. Libraries are not watched."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._sources: dict[str, Source] = {}
        self._count = len(sys.modules)

    def watch(self) -> None:
        """From now on, note each file that is imported, and look at them after each cell."""
        get_code = SourceFileLoader.get_code

        def note_and_get_code(loader: SourceFileLoader, fullname: str) -> Any:
            self._note(fullname, loader.path)
            return get_code(loader, fullname)

        SourceFileLoader.get_code = note_and_get_code  # type: ignore[method-assign, assignment]
        self._shell.events.register("post_run_cell", self._report)

    def _note(self, name: str, path: str) -> None:
        if is_library(path):
            return
        with suppress(OSError):
            earlier, self._sources[name] = self._sources.get(name), Source(path)
            if earlier:
                earlier.refresh()
            if earlier and earlier.has_changed:
                # Python would trust its bytecode after an edit of one length within one second.
                os.remove(importlib.util.cache_from_source(path))

    def _note_other_loaders(self) -> None:
        """pytest, for one, has a loader of its own. New modules are last in `sys.modules`."""
        added, self._count = len(sys.modules) - self._count, len(sys.modules)
        for name in list(itertools.islice(reversed(sys.modules), max(added, 0))):
            path = _file_of(name)
            if path.endswith(".py") and name not in self._sources:
                self._note(name, path)

    def _report(self, result: Any) -> None:
        """Once for each edit, and again for each cell that names the module."""
        if len(sys.modules) != self._count:
            self._note_other_loaders()
        for name, source in list(self._sources.items()):
            with suppress(OSError):
                source.refresh()
            if not source.has_changed or _file_of(name) != source.path:
                continue
            code = result.info.raw_cell if result else ""
            if source.was_reported and not re.search(rf"\b{re.escape(name)}\b", code):
                continue
            source.was_reported = True
            text = (
                f"{source.path} has changed, but this session still runs the `{name}` that it "
                f"imported before. Run `import importlib, sys; importlib.reload(sys.modules["
                f"{name!r}])`, then repeat any `from {name} import`; or reset the session."
            )
            fields = {"module": name, "path": source.path}
            notice = {"code": "stale_module", "text": text, "fields": fields}
            self._shell.display_pub.publish({"application/x-cellblock-notice": notice})


def _file_of(name: str) -> str:
    try:  # Ordinary attribute access would make a lazy module load itself.
        path = object.__getattribute__(sys.modules.get(name), "__file__")
    except AttributeError:
        return ""
    return path if isinstance(path, str) else ""
