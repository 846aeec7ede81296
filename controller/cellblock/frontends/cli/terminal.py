"""What is drawn in a terminal. Rich reads a `str` as markup, so all text goes in as `Text`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.spinner import Spinner
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from cellblock.frontends.cli import streams
from cellblock.frontends.cli.streams import one_line
from cellblock.sanitiser import sanitise

if TYPE_CHECKING:
    from cellblock.models.notebooks import NotebookEdited

MAX_LINE_CHARS = 4000
EDIT_LINES = 6
MAX_TREE_DEPTH = 20
CHECK_STYLES = {"pass": "green", "fail": "bold red", "warn": "yellow", "skip": "dim"}


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def literal(text: str, style: str = "") -> Text:
    return Text(sanitise(text), style, overflow="fold")


def clipped(line: str) -> str:
    return line if len(line) <= MAX_LINE_CHARS else f"{line[:MAX_LINE_CHARS]}…"


def left_out(count: int, what: str) -> Text:
    return Text(f"… {count:,} {what}{'s' * (count != 1)}", "dim")


def source(code: str, language: str, limit: int | None) -> RenderableType:
    """Highlighted in the terminal's own colours, which suit its background, light or dark."""
    lines = sanitise(code).rstrip("\n").split("\n")
    shown = "\n".join(map(clipped, lines[:limit]) if limit else lines)
    syntax = Syntax(shown, language, theme="ansi_dark", background_color="default", word_wrap=True)
    rest = len(lines) - limit if limit else 0
    return Group(syntax, left_out(rest, "more line")) if rest > 0 else syntax


def json_tree(value: Any, limit: int | None) -> RenderableType:
    """At most `limit` entries, depth first."""

    def grow(parent: Tree, value: Any, depth: int) -> Iterator[None]:
        for key, child in _entries(value) if depth < MAX_TREE_DEPTH else ():
            yield  # Before the entry is added, so that we learn whether there are more.
            label = Text.assemble((clipped(one_line(str(key))), "cyan"), ": ", _summary(child))
            yield from grow(parent.add(label), child, depth + 1)

    root = Tree(Text.assemble(("JSON ", "bold"), _summary(value)), guide_style="dim")
    steps = sum(1 for _ in islice(grow(root, value, 0), limit and limit + 1))
    return Group(root, Text("… more entries", "dim")) if limit and steps > limit else root


def _entries(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def _summary(value: Any) -> Text:
    if isinstance(value, dict | list):
        return Text(f"{{{len(value)}}}" if isinstance(value, dict) else f"[{len(value)}]", "dim")
    return literal(clipped(compact(value)), "green" if isinstance(value, str) else "magenta")


def compact(value: Any) -> str:
    from pydantic_core import to_json

    return sanitise(to_json(value).decode())


def status_event(event: dict[str, Any]) -> Text:
    details = " ".join(f"{key}={compact(value)}" for key, value in event.items() if key != "op")
    line = Text.assemble((f"• {one_line(str(event.get('op')))} ", "cyan"), literal(details, "dim"))
    line.truncate(200, overflow="ellipsis")
    return line


def show_edit(edited: "NotebookEdited", expand: bool) -> None:
    cell_type = edited.cell_type or ""
    place = f" {one_line(edited.path)}, cell {edited.cell_index} ({one_line(cell_type)})"
    language = {"code": "python", "markdown": "markdown"}.get(cell_type, "text")
    code = source(edited.cell_source or "", language, None if expand else EDIT_LINES)
    console().print(
        Text.assemble(("✓ ", "green"), (edited.action, "bold"), place, overflow="fold"),
        Panel(code, border_style="dim"),
        literal(edited.text.splitlines()[0], "dim"),
        sep="\n",
    )


def show_error(message: str) -> None:
    block = Panel(literal(message), title=Text("Error"), title_align="left", border_style="red")
    console(stderr=True).print(block)


def show_checks(checks: list[tuple[str, str, str, str | None]]) -> None:
    if not os.isatty(streams.STDOUT):
        for status, name, detail, fix in checks:
            streams.out(f"{status}  {name}: {detail}" + (f"\n      Fix: {fix}" if fix else ""))
        return
    grid = Table.grid(padding=(0, 2))
    for status, name, detail, fix in checks:
        advice = literal(f"\nFix: {fix}" if fix else "", "yellow")
        parts = literal(name, "bold"), ": ", literal(detail), advice
        grid.add_row(Text(status, CHECK_STYLES[status]), Text.assemble(*parts, overflow="fold"))
    console().print(grid)


@contextmanager
def working(label: str) -> Iterator[Callable[[str], None]]:
    """A spinner on standard error, if that is a terminal. Yields a way to change its label."""
    spinner = Spinner("dots", Text(one_line(label)), style="cyan")
    with Live(spinner, console=console(stderr=True), transient=True, refresh_per_second=10):
        yield lambda label: spinner.update(text=Text(one_line(label)))
