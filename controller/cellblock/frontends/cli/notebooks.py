"""`cellblock notebook`."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from cellblock.errors import InvalidRequest
from cellblock.frontends.cli import streams
from cellblock.frontends.cli.invocation import Invocation, command, group
from cellblock.frontends.cli.jobs import show_started
from cellblock.frontends.cli.options import Background, Cwd, Env, Expand, Session, variables

if TYPE_CHECKING:
    from cellblock.models.calls import Image, Progress
    from cellblock.models.notebooks import NotebookRan, NotebookView

app = group("notebook", "Read, edit and run .ipynb files in the workspace.")

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

Path = Annotated[str, Argument(metavar="PATH", help="Relative to the workspace, or to --cwd.")]
Index = Annotated[int | None, Option("--index", metavar="N", help="The cell's place, from 0.")]
Id = Annotated[str | None, Option("--id", metavar="ID", help="The cell's id.")]
Content = Annotated[str | None, Option(metavar="TEXT", help="The source; - is standard input.")]
File = Annotated[str | None, Option("--file", "-f", metavar="FILE", help="The source's file.")]
Revision = Annotated[
    str | None, Option(metavar="REVISION", help="Refuse if the file has changed since.")
]
CellType = Literal["code", "markdown", "raw"]
Images = Annotated[str | None, Option(metavar="DIR", help="Save the cells' images here.")]


@command(app)
def create(cli: Invocation, path: Path, cwd: Cwd = None) -> None:
    """Make an empty notebook."""
    cli.perform("CREATE_NOTEBOOK", path=path, cwd=cwd)


@command(app)
def read(
    cli: Invocation,
    path: Path,
    index: Index = None,
    id: Id = None,
    count: Annotated[int | None, Option(metavar="N", help="How many cells to show.")] = None,
    outline: Annotated[bool, Option("--outline", help="One line a cell.")] = False,
    images: Images = None,
    cwd: Cwd = None,
) -> None:
    """Print an outline, or whole cells with their outputs."""
    from cellblock.models.operations import READ_NOTEBOOK

    which = {"cell_index": index, "cell_id": id, "count": count, "outline": outline or None}
    view = cli.ask(READ_NOTEBOOK, path=path, cwd=cwd, **which)
    body, notices = _in_flags(view)
    cli.show(view, "\n".join([body, *notices]))
    _save_images(cli, view.images, images)


@command(app)
def edit(
    cli: Invocation,
    path: Path,
    index: Index = None,
    id: Id = None,
    content: Content = None,
    file: File = None,
    type: Annotated[CellType | None, Option(help="Change the cell's type.")] = None,
    if_revision: Revision = None,
    cwd: Cwd = None,
    expand: Expand = False,
) -> None:
    """Replace a cell's source, or change its type."""
    changes_only_the_type = type is not None and content is None and file is None
    source = None if changes_only_the_type else _source(content, file)
    _change(cli, "edit", path, index, id, if_revision, cwd, expand, content=source, cell_type=type)


@command(app)
def insert(
    cli: Invocation,
    path: Path,
    index: Index = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="Insert after this cell.")] = None,
    content: Content = None,
    file: File = None,
    type: Annotated[CellType, Option(help="The cell's type.")] = "code",
    if_revision: Revision = None,
    cwd: Cwd = None,
    expand: Expand = False,
) -> None:
    """Insert a cell, by default at the end."""
    source = _source(content, file)
    _change(
        cli, "insert", path, index, id, if_revision, cwd, expand, content=source, cell_type=type
    )


@command(app)
def delete(
    cli: Invocation,
    path: Path,
    index: Index = None,
    id: Id = None,
    if_revision: Revision = None,
    cwd: Cwd = None,
    expand: Expand = False,
) -> None:
    """Delete a cell, and print its source."""
    _change(cli, "delete", path, index, id, if_revision, cwd, expand)


@command(app)
def move(
    cli: Invocation,
    path: Path,
    to: Annotated[int, Option(metavar="N", help="The cell's new index.")],
    index: Index = None,
    id: Id = None,
    if_revision: Revision = None,
    cwd: Cwd = None,
    expand: Expand = False,
) -> None:
    """Move a cell, with its outputs."""
    _change(cli, "move", path, index, id, if_revision, cwd, expand, to_index=to)


@command(app, "clear-outputs")
def clear_outputs(
    cli: Invocation,
    path: Path,
    index: Index = None,
    id: Id = None,
    if_revision: Revision = None,
    cwd: Cwd = None,
) -> None:
    """Remove the outputs of one cell, or of all."""
    which = {"cell_index": index, "cell_id": id, "if_revision": if_revision}
    cli.perform("EDIT_NOTEBOOK", action="clear_outputs", path=path, cwd=cwd, **which)


@command(app)
def run(
    cli: Invocation,
    path: Path,
    index: Annotated[int | None, Option("--index", metavar="N", help="Run only this cell.")] = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="Run only this cell.")] = None,
    first: Annotated[int | None, Option("--from", metavar="N", help="The first to run.")] = None,
    last: Annotated[int | None, Option("--to", metavar="N", help="The last to run.")] = None,
    parameter: Annotated[
        list[str] | None,
        Option("--parameter", "-p", metavar="NAME=VALUE", help="JSON, or else text; repeatable."),
    ] = None,
    keep: Annotated[
        bool, Option("--keep", help="Keep the variables, for later runs of some cells.")
    ] = False,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="PATH", help="Save here, and not in place.")
    ] = None,
    session: Session = None,
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="For each cell, 1 to 600. [default: 30]")
    ] = None,
    cwd: Cwd = None,
    env: Env = None,
    images: Images = None,
    background: Background = False,
) -> int:
    """Run the code cells in the sandbox, and save their outputs."""
    from contextlib import ExitStack

    from cellblock.frontends.cli.client import Client
    from cellblock.models.operations import RUN_NOTEBOOK, START_NOTEBOOK

    request = RUN_NOTEBOOK.request.of(
        path=path,
        cell_index=index,
        cell_id=id,
        from_index=first,
        to_index=last,
        parameters=_parameters(parameter or []),
        output=output,
        keep=keep,
        session=session,
        timeout=timeout,
        cwd=cwd,
        env=variables(env),
    )
    if background:
        show_started(cli, cli.ask(START_NOTEBOOK, **dict(request)))
        return streams.Exit.OK
    client, status, has_begun = Client(cli.settings()), None, False

    async def on_progress(event: "Progress") -> None:
        nonlocal has_begun
        has_begun = True
        if status:
            status(f"Running cell {event.cell} of {path}")

    with ExitStack() as shown:
        if os.isatty(streams.STDERR):
            from cellblock.frontends.cli.terminal import working

            status = shown.enter_context(working(f"Starting {path}"))
        try:
            ran = client.drive(client.follow(RUN_NOTEBOOK, request, on_progress))
        except streams.Cancelled as error:
            kept = f"The outputs so far go into {output or path}." if has_begun else "Nothing ran."
            raise streams.Cancelled(f"{error} {kept}") from None
    body, notices = _in_flags(ran)
    cli.show(ran, body)
    if not cli.as_json:
        failure = [f"{ran.error.name}: {ran.error.value}"] if ran.error else []
        streams.note("\n".join([*failure, *notices]))
    _save_images(cli, ran.images, images)
    return streams.Exit.after(ran.status)


def _in_flags(answer: "NotebookView | NotebookRan") -> tuple[str, list[str]]:
    """The text without its notices; and those, worded anew where they name a request's fields."""
    sentences = []
    for notice in answer.notices:
        sentence, fields = str(notice), notice.fields
        if notice.code == "more_cells":
            rest = "--outline" if fields["outline"] else f"--count {fields['remaining']}"
            sentence = f"[More cells follow. Read on with --index {fields['next_index']} {rest}.]"
        elif notice.code == "notebook_stopped" and fields["from_index"] is not None:
            sentence = (
                f"It stopped at cell {fields['cell']}, counting from 0. Variables are kept: fix "
                f"it, and run with --from {fields['from_index']}."
            )
        sentences.append(sentence)
    return answer.text.removesuffix("".join(f"\n{n}" for n in answer.notices)), sentences


def _parameters(pairs: list[str]) -> dict[str, Any] | None:
    import json

    parameters: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise InvalidRequest("--parameter takes NAME=VALUE.")
        try:
            # As text, Python's "False" would count as true.
            value = json.loads(PYTHON_WORDS.get(text, text), parse_constant=str)
        except (ValueError, RecursionError):
            value = text
        parameters[name] = value
    return parameters or None


def _save_images(cli: Invocation, images: "list[Image]", folder: str | None) -> None:
    if folder is not None:
        from cellblock.frontends.cli.image_saver import ImageSaver

        saver = ImageSaver(cli.settings(), folder)
        for image in images:
            streams.note(saver.save(image))


def _source(content: str | None, file: str | None) -> str | None:
    from cellblock.models.notebooks import MAX_SOURCE_CHARS

    if (content is None) == (file is None):
        raise InvalidRequest("Give the cell's source with either --content or --file.")
    if file is not None or content == "-":
        return streams.read("-" if file is None else file, MAX_SOURCE_CHARS)
    return content


def _change(
    cli: Invocation,
    action: str,
    path: str,
    index: int | None,
    id: str | None,
    if_revision: str | None,
    cwd: str | None,
    expand: bool,
    **cell: Any,
) -> None:
    from cellblock.models.operations import EDIT_NOTEBOOK

    if index is None and id is None and action != "insert":
        raise InvalidRequest("Say which cell, with --index or --id.")
    which = {"cell_index": index, "cell_id": id, "if_revision": if_revision}
    edited = cli.ask(EDIT_NOTEBOOK, action=action, path=path, cwd=cwd, **which, **cell)
    if os.isatty(streams.STDOUT) and not cli.as_json:
        from cellblock.frontends.cli.terminal import show_edit

        show_edit(edited, expand)
    elif action == "delete":  # `text` may have only the ends of a long source.
        cli.show(edited, f"{edited.text.splitlines()[0]}\n{edited.cell_source}")
    else:
        cli.show(edited)
