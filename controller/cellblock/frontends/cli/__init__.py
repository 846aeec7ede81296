"""The `cellblock` command. Each command imports what it needs as it runs, to start quickly."""

import gc
import json
import os
import sys
from contextlib import suppress
from typing import NoReturn

from cellblock.errors import CellblockError, InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.streams import Cancelled, Exit


def main() -> NoReturn:
    # Were a standard descriptor closed, the next file to be opened would be taken for it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= streams.STDERR:
        pass
    os.close(descriptor)
    _start_quickly()
    status = _dispatch()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    # All is closed by now. Python's own exit would take apart every module first, and would wait
    # for a thread that is writing to a pipe that nobody reads.
    os._exit(status)


def _start_quickly() -> None:
    if not {"serve", "mcp", "repl"}.intersection(sys.argv):
        gc.set_threshold(100_000)  # A short command is mostly imports, which make little garbage.
    # Pydantic would read every installed package's metadata, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # httpx would load its own command line, with Click, Rich and Pygments. It copes without.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def _dispatch() -> int:
    try:
        import typer

        from cellblock.frontends.cli.commands import app

        try:
            return app(prog_name="cellblock", standalone_mode=False) or Exit.OK
        except typer.TyperException as error:
            command = getattr(getattr(error, "ctx", None), "command_path", "cellblock")
            raise InvalidRequest(f"{error.format_message()}\nSee `{command} --help`.") from None
    except KeyboardInterrupt:
        return Exit.CANCELLED
    except Cancelled as error:
        return _report(error, Exit.CANCELLED)
    except CellblockError as error:
        return _report(error, Exit.USAGE if isinstance(error, InvalidRequest) else Exit.BROKEN)
    except streams.ReaderGone:
        return Exit.READER_GONE
    except OSError as error:
        return _report(CellblockError(str(error)), Exit.BROKEN)
    except Exception:
        sys.__excepthook__(*sys.exc_info())
        return Exit.BROKEN  # Python's own 1 would put the blame on the user's code.


def _report(error: CellblockError, status: int) -> int:
    with suppress(streams.ReaderGone, CellblockError):
        if "--json" in sys.argv:
            streams.out(json.dumps({"error": {"code": error.code, "message": str(error)}}))
        elif os.isatty(streams.STDERR):
            from cellblock.frontends.cli.terminal import show_error

            show_error(str(error))
        else:
            streams.note(f"Error: {error}")
    return status
