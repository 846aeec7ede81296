"""`cellblock gateway` and `cellblock image`."""

import json
from typing import Annotated

from typer import Option

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.invocation import Invocation, command, group

MAX_REQUIREMENTS_CHARS = 1_000_000

app = group("gateway", "Look at or stop the container that code runs in.")
image = group("image", "Build the sandbox's image.")


@command(app)
def status(cli: Invocation) -> None:
    """Say whether the workspace's gateway is running."""
    from cellblock.models.operations import GATEWAY_STATUS

    found = cli.ask(GATEWAY_STATUS)
    rows = [
        ("gateway", "running" if found.running else "not running"),
        ("settings", "other than the present ones" if found.has_other_settings else ""),
        ("backend", found.backend),
        ("workspace", found.workspace),
        ("url", found.url),
        ("capabilities", ", ".join(found.capabilities)),
    ]
    cli.show(found, streams.table(*(row for row in rows if row[1])))


@command(app)
def stop(cli: Invocation) -> None:
    """Stop the gateway, and with it every session."""
    cli.perform("STOP_GATEWAY")


@command(app)
def logs(cli: Invocation) -> None:
    """Print the end of the gateway's log."""
    cli.perform("GATEWAY_LOGS")


@command(image)
def build(
    cli: Invocation,
    requirements: Annotated[
        str | None, Option(metavar="FILE", help="Add the packages in this requirements file.")
    ] = None,
    print_tag: Annotated[
        bool, Option("--print-tag", help="Only print the tag, as a key for a CI cache.")
    ] = False,
) -> None:
    """Build the image if it is missing, and print its tag."""
    from cellblock.backends.docker.image import ensure_image, image_tag

    settings = cli.settings()
    if not print_tag and (settings.url or settings.backend == "external"):
        raise InvalidRequest(
            f"The gateway behind {settings.url or settings.gateway_url} is run by someone else. "
            "Under compose, set CELLBLOCK_PACKAGES and use: docker compose build gateway"
        )
    wanted = streams.read(requirements, MAX_REQUIREMENTS_CHARS) if requirements else ""
    tag = (image_tag if print_tag else ensure_image)(settings, requirements=wanted)
    streams.out(json.dumps({"tag": tag}) if cli.as_json else tag)
    if not (print_tag or cli.as_json):
        streams.note(
            f'To use it, set CELLBLOCK_IMAGE={tag}, or image = "{tag}" in config.toml.'
            if wanted
            else "The image is ready, and `cellblock run` will use it."
        )
