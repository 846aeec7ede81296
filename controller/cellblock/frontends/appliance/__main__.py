"""The `cellblock` command, and the steps that scripts/up asks for by name."""

import os
import sys
import time
from collections.abc import Callable

from cellblock.backends.compose import PORT
from cellblock.client.token import server_token
from cellblock.errors import CellblockError, GatewayError
from cellblock.frontends import cli
from cellblock.frontends.appliance import additions, environment
from cellblock.settings import Settings

START_SECONDS = 60
FIRST_CELL = "import sys; print('The sandbox ran a first cell, on Python', sys.version.split()[0])"


def run_first_cell() -> None:
    from cellblock import Sandbox

    deadline = time.monotonic() + START_SECONDS
    with Sandbox.connect(f"http://127.0.0.1:{PORT}", server_token(Settings.load())) as box:
        while True:
            try:
                box.sessions()
                break
            except GatewayError:  # The server is not listening yet.
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        print(box.run(FIRST_CELL).raise_for_status().stdout, end="")


STEPS: dict[str, Callable[..., None]] = {
    "host-paths": additions.print_host_paths,
    "additions": additions.print_additions,
    "first-cell": run_first_cell,
}


def main(step: str = "", *arguments: str) -> None:
    try:
        if step in STEPS:
            STEPS[step](*arguments)
        else:
            os.environ |= environment.derived()
            cli.main()
    except CellblockError as error:
        sys.exit(f"cellblock: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
