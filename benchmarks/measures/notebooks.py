"""Editing and running notebooks, beside Jupyter's own tools."""

import json
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output

from contenders.ours import Cellblock
from measures.checks import expect
from measures.commands import command
from stopwatch import Stopwatch

CELLS_TO_RUN = 100


def cells_in(path: Path) -> list[dict[str, Any]]:
    return json.loads(path.read_bytes())["cells"]


async def time_edits(
    path: Path, watch: Stopwatch, cells: int, edit: Callable[[int, str], Awaitable[Any]]
) -> None:
    # A cell comes to 10 KB in the file.
    outputs = [new_output("stream", text=f"{'x' * 87}\n" * 100)]
    notebook = new_notebook()
    notebook.cells = [new_code_cell(f"x = {i}", outputs=outputs) for i in range(cells)]
    nbformat.write(notebook, path)
    wanted, index = cells_in(path), cells // 2
    for number in watch.rounds(300):
        with watch.lap():
            await edit(index, f"y = {number}")
        wanted[index]["source"] = [f"y = {number}"]
        if cells_in(path) != wanted:
            raise ValueError("The notebook does not differ by exactly the edit")


async def our_edit(ours: Cellblock, watch: Stopwatch, cells: int) -> None:
    async def edit(index: int, source: str) -> None:
        await ours.box.notebooks.edit("edit.ipynb", action="edit", cell_index=index, content=source)

    await time_edits(ours.workspace / "edit.ipynb", watch, cells, edit)


async def nbformat_edit(watch: Stopwatch, cells: int) -> None:
    async def edit(index: int, source: str) -> None:
        notebook = nbformat.read(path, as_version=4)
        notebook.cells[index].source = source
        nbformat.write(notebook, path)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edit.ipynb")
        await time_edits(path, watch, cells, edit)


async def time_runs(path: Path, watch: Stopwatch, run: Callable[[], Awaitable[Any]]) -> None:
    notebook = new_notebook(cells=[new_code_cell(f"print({i})") for i in range(CELLS_TO_RUN)])
    for _ in watch.rounds(10):
        nbformat.write(notebook, path)
        with watch.lap():
            await run()
        texts = [
            "".join(part for output in cell["outputs"] for part in output["text"])
            for cell in cells_in(path)
        ]
        expect(texts, [f"{i}\n" for i in range(CELLS_TO_RUN)])


async def our_run(ours: Cellblock, watch: Stopwatch) -> None:
    path = ours.workspace / "run.ipynb"
    words = "cellblock", "notebook", "run", path.name
    await time_runs(path, watch, lambda: command(*words, environment=ours.environment))


async def jupyter_execute(watch: Stopwatch) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.ipynb")
        await time_runs(path, watch, lambda: command("jupyter", "execute", "--inplace", path))
