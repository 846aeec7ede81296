"""The `cellblock` command. Each command imports what it needs as it runs, to start quickly."""

import json
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from cellblock.errors import CellblockError, InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.streams import Cancelled, Exit

if TYPE_CHECKING:
    from cellblock.frontends.cli.invocation import SharedOptions


def main() -> NoReturn:
    # Were a standard descriptor closed, the next file to be opened would be taken for it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= streams.STDERR:
        pass
    os.close(descriptor)
    # httpx would load its own command line, with Click, Rich and Pygments, which is an eighth of a
    # command's time. It copes without.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    status = _dispatch(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    # All is closed by now. Python's own exit would take apart every module first, and would wait
    # for a thread that is writing to a pipe that nobody reads.
    os._exit(status)


def _dispatch(arguments: list[str]) -> int:
    shared = None
    try:
        import typer

        from cellblock.frontends.cli.commands import app
        from cellblock.frontends.cli.invocation import SharedOptions

        # Parsing decides this. The first value serves a command line that cannot be parsed.
        shared = SharedOptions(as_json="--json" in arguments)
        try:
            return (
                app(arguments, obj=shared, prog_name="cellblock", standalone_mode=False) or Exit.OK
            )
        except typer.TyperException as error:
            command = getattr(getattr(error, "ctx", None), "command_path", "cellblock")
            raise InvalidRequest(f"{error.format_message()}\nSee `{command} --help`.") from None
    except KeyboardInterrupt:
        return Exit.CANCELLED
    except Cancelled as error:
        return _report(error, shared, Exit.CANCELLED)
    except CellblockError as error:
        return _report(
            error, shared, Exit.USAGE if isinstance(error, InvalidRequest) else Exit.BROKEN
        )
    except streams.ReaderGone:
        return Exit.READER_GONE
    except OSError as error:
        return _report(CellblockError(str(error)), shared, Exit.BROKEN)
    except Exception:
        sys.__excepthook__(*sys.exc_info())
        return Exit.BROKEN  # Python's own 1 would put the blame on the user's code.


def _report(error: CellblockError, shared: "SharedOptions | None", status: int) -> int:
    with suppress(streams.ReaderGone, CellblockError):
        if shared and shared.as_json:
            streams.out(json.dumps({"error": {"code": error.code, "message": str(error)}}))
        elif os.isatty(streams.STDERR):
            from cellblock.frontends.cli.terminal import show_error

            show_error(str(error))
        else:
            streams.note(f"Error: {error}")
    return status
