"""Each feature as a workload of a given size, spelled for each front door.

A workload's function sets the workspace and the session up, through a sandbox of its own. The
inputs are seeded, and unlike those of the other measures: wide characters, colours, tables, many
files.
"""

import base64
import json
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cellblock import AsyncSandbox

SESSION = "workloads"
WORDS = ["größe", "naïve", "温度", "данные", "loss", "epoch", "0.25", "✓", "user_id", "2031-04-05"]


@dataclass
class Workload:
    """`says` must be in the answer. A door that lacks the feature has None."""

    says: str
    sdk: Callable[[AsyncSandbox], Awaitable[Any]]
    mcp: tuple[str, dict[str, Any]] | None = None
    cli: Sequence[str] | None = None


def prose(lines: int) -> list[str]:
    chance = random.Random(lines)
    return [" ".join(chance.choices(WORDS, k=chance.randint(3, 20))) + "\n" for _ in range(lines)]


def call(says: str, *cells: str) -> Workload:
    return Workload(
        says,
        lambda box: box.session(SESSION).run(cells),
        ("python", {"cells": [{"code": code} for code in cells], "session": SESSION}),
        ["run", "--session", SESSION, *cells],
    )


async def given(box: AsyncSandbox, code: str) -> Any:
    return (await box.session(SESSION).run(code)).raise_for_status()


async def cells(_: AsyncSandbox, count: int) -> Workload:
    steps = [f"total += len(str({n}))\nf'{{total:,}} so far'" for n in range(count - 1)]
    total = sum(len(str(n)) for n in range(count - 1))
    return call(f"'{total} so far'", "total = 0", *steps)


async def source(_: AsyncSandbox, functions: int) -> Workload:
    code = "".join(
        f'def f{n}(x):\n    """Is it?\n    """\n    return "%d" % (x + {n})\n'
        for n in range(functions)
    )
    return call(f"'{functions + 999}'", f"# Made up.\n{code}f{functions - 1}(1000)")


async def failure(box: AsyncSandbox, depth: int) -> Workload:
    await given(box, "def odd(n): return even(n - 1)\ndef even(n): return odd(n) if n else {}[n]")
    return call("KeyError: 0", f"even({depth // 2})")


async def coloured_log(box: AsyncSandbox, lines: int) -> Workload:
    await box.files.put("prose.txt", "".join(prose(lines)))
    await given(box, "lines = open('prose.txt').read().splitlines()")
    code = "for n, line in enumerate(lines): print(f'\\x1b[32m{n}\\x1b[0m {line}')"
    return call(f"{lines - 1} {prose(lines)[-1].strip()}", code)


async def progress_bar(_: AsyncSandbox, steps: int) -> Workload:
    code = f"for n in range({steps}): print(f'\\r{{n + 1}} of {steps} █', end='', flush=True)"
    return call(f"{steps} of {steps}", code)


async def data_frame(box: AsyncSandbox, rows: int) -> Workload:
    table = f"pd.DataFrame({{'key': np.arange({rows}) % 7, 'one': 1.0}})"
    await given(box, f"import numpy as np, pandas as pd; frame = {table}")
    return call(str(rows // 7), "frame.groupby('key').sum()")


async def html_table(box: AsyncSandbox, rows: int) -> Workload:
    row = "f'<tr><td>{n}</td><td><b>größe</b> {n * n}</td><td>&lt;none&gt;</td></tr>'"
    await given(box, f"from IPython.display import HTML; rows = [{row} for n in range({rows})]")
    return call(f"**größe** {(rows - 1) ** 2}", "HTML(f'<table>{\"\".join(rows)}</table>')")


async def displays(_: AsyncSandbox, count: int) -> Workload:
    return call(f"'step': {count - 1}", f"for n in range({count}): display({{'step': n}})")


async def plots(box: AsyncSandbox, count: int) -> Workload:
    await given(box, "import numpy as np, matplotlib.pyplot as plt; np.random.seed(1)")
    draw = "plt.hist(np.random.randn(500), label='x'); plt.title(n); plt.legend(); plt.show()"
    return call("<Figure size 640x480", f"for n in range({count}): {draw}")


async def saved_files(_: AsyncSandbox, count: int) -> Workload:
    save = "open(f'{os.environ[\"ARTIFACTS\"]}/{n}.bin', 'wb').write(os.urandom(20_000))"
    return call("Saved 0.bin as artifact://", f"import os\nfor n in range({count}): {save}")


async def bash(box: AsyncSandbox, lines: int) -> Workload:
    await box.files.put("prose.txt", "".join(prose(lines)))
    command = "cat -n prose.txt"
    return Workload(
        f"{lines}\t",
        lambda box: box.session(SESSION).bash(command),
        ("bash", {"command": command, "session": SESSION}),
        ["run", "--session", SESSION, "--bash", command],
    )


async def restore(box: AsyncSandbox, objects: int) -> Workload:
    await given(box, f"things = [{{'n': str(n)}} for n in range({objects})]")
    await box.session(SESSION).checkpoint("full")
    return Workload(
        "",
        lambda box: box.session(SESSION).restore("full"),
        ("session", {"action": "restore", "session": SESSION, "name": "full"}),
        ["session", "restore", SESSION, "full"],
    )


async def list_sessions(box: AsyncSandbox, count: int) -> Workload:
    for number in range(count):
        await box.session(f"other{number}").run("")
    return Workload(
        f"other{count - 1}",
        lambda box: box.sessions(),
        ("session", {"action": "list"}),
        ["session", "list"],
    )


async def search_artifact(box: AsyncSandbox, megabytes: int) -> Workload:
    code = f"for _ in range({megabytes}): print('größe 温度 loss 0.25 step 12345678\\n' * 25_000)"
    stored = (await given(box, f"{code}\nprint('the needle')")).truncation.artifact
    return Workload(
        f"{megabytes * 25_001 + 1}: the needle",
        lambda box: box.artifacts.read(stored, search="needle"),
        ("artifact_read", {"id": stored, "search": "needle"}),
        ["artifact", "read", stored, "--search", "needle"],
    )


async def put_and_get(_: AsyncSandbox, megabytes: int) -> Workload:
    data = random.Random(megabytes).randbytes(megabytes * 10**6)

    async def there_and_back(box: AsyncSandbox) -> bool:
        await box.files.put("data.bin", data)
        return await box.files.get("data.bin") == data

    return Workload("True", there_and_back)


async def list_files(box: AsyncSandbox, count: int) -> Workload:
    await given(box, f"for n in range({count}): write(f'many/{{n}}.csv', 'a,b')")
    return Workload(f"many/{count - 1}.csv", lambda box: box.files.list("many"))


async def put_notebook(box: AsyncSandbox, count: int) -> None:
    chance, made = random.Random(count), []
    for n in range(count):
        png = b"\x89PNG\r\n\x1a\n" + chance.randbytes(20_000)
        picture = {"image/png": base64.b64encode(png).decode()}
        outputs = [{"name": "stdout", "output_type": "stream", "text": prose(n % 40)}]
        outputs += [{"data": picture, "metadata": {}, "output_type": "display_data"}] * (n % 5 == 0)
        cell = {"cell_type": "code", "execution_count": n, "id": f"c{n}", "metadata": {}}
        made.append(cell | {"outputs": outputs, "source": [f"x = {n}\n", "print(x, '温度')"]})
    notebook = {"cells": made, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    await box.files.put("workload.ipynb", json.dumps(notebook, indent=1, ensure_ascii=False))


async def outline(box: AsyncSandbox, count: int) -> Workload:
    await put_notebook(box, count)
    return Workload(
        f"id=c{count - 1} ",
        lambda box: box.notebooks.read("workload.ipynb"),
        ("notebook_read", {"notebook_path": "workload.ipynb"}),
        ["notebook", "read", "workload.ipynb"],
    )


async def edit_by_id(box: AsyncSandbox, count: int) -> Workload:
    await put_notebook(box, count)
    change = {"action": "edit", "cell_id": f"c{count - 2}", "content": "y = 1"}
    return Workload(
        f"Replaced cell {count - 2} ",
        lambda box: box.notebooks.edit("workload.ipynb", **change),
        ("notebook", {"notebook_path": "workload.ipynb", **change}),
        ["notebook", "edit", "workload.ipynb", "--id", change["cell_id"], "--content", "y = 1"],
    )


async def move_cell(box: AsyncSandbox, count: int) -> Workload:
    await put_notebook(box, count)
    change = {"action": "move", "cell_index": 0, "to_index": count - 1}
    return Workload(
        f"to position {count - 1}.",
        lambda box: box.notebooks.edit("workload.ipynb", **change),
        ("notebook", {"notebook_path": "workload.ipynb", **change}),
        ["notebook", "move", "workload.ipynb", "--index", "0", "--to", str(count - 1)],
    )


async def run_one_cell(box: AsyncSandbox, count: int) -> Workload:
    await put_notebook(box, count)
    last = count - 1
    return Workload(
        f"{last} 温度",
        lambda box: box.notebooks.run("workload.ipynb", cell_index=last),
        ("notebook_run", {"notebook_path": "workload.ipynb", "cell_index": last}),
        ["notebook", "run", "workload.ipynb", "--index", str(last)],
    )


async def export(box: AsyncSandbox, count: int) -> Workload:
    await box.session(SESSION).run([f"print({line!r})" for line in prose(count)], reset=True)
    return Workload(
        f"Wrote {count} cells",
        lambda box: box.session(SESSION).export("export.ipynb", overwrite=True),
        cli=["session", "export", SESSION, "export.ipynb", "--overwrite"],
    )


async def run_notebook(box: AsyncSandbox, count: int) -> Workload:
    await put_notebook(box, count)
    return Workload(
        f"Ran {count} of {count} ",
        lambda box: box.notebooks.run("workload.ipynb"),
        ("notebook_run", {"notebook_path": "workload.ipynb"}),
        ["notebook", "run", "workload.ipynb"],
    )


# A title, the usual size, and the workload.
async def exec_output(_: AsyncSandbox, megabytes: int) -> Workload:
    words = ["sh", "-c", f"head -c {megabytes}M /dev/zero | tr '\\0' x; echo finished"]

    async def ask(box: AsyncSandbox) -> str:
        return (await box.exec(words)).stdout[-9:].decode()

    return Workload("finished", ask, cli=["exec", "--", *words])


async def job(_: AsyncSandbox, lines: int) -> Workload:
    async def ask(box: AsyncSandbox) -> str:
        started = await box.jobs.start(["seq", str(lines)])
        await started.wait()
        return await started.read()

    return Workload(f"{lines}\n", ask)


WORKLOADS: list[tuple[str, int, Callable[[AsyncSandbox, int], Awaitable[Workload]]]] = [
    ("A call of {} cells", 5, cells),
    ("A cell that defines {} functions", 25, source),
    ("An error {} frames deep", 20, failure),
    ("{} coloured lines", 10_000, coloured_log),
    ("A progress bar of {} steps", 10_000, progress_bar),
    ("A summary of a frame of {} rows", 100_000, data_frame),
    ("An HTML table of {} rows", 50, html_table),
    ("{} displays", 50, displays),
    ("{} histogram", 1, plots),
    ("{} files in `$ARTIFACTS`", 5, saved_files),
    ("bash, printing {} lines", 1000, bash),
    ("exec, printing {} MB", 5, exec_output),
    ("A job that prints {} lines, from start to end", 10_000, job),
    ("Restoring {} objects", 100_000, restore),
    ("Listing {} sessions", 3, list_sessions),
    ("Searching a {} MB artifact", 10, search_artifact),
    ("Putting and getting a {} MB file", 5, put_and_get),
    ("Listing {} files", 200, list_files),
    ("The outline of {} notebook cells", 50, outline),
    ("Editing one of {} cells by its id", 50, edit_by_id),
    ("Moving one of {} cells", 50, move_cell),
    ("Running {} notebook cells", 50, run_notebook),
    ("Running one of {} cells", 50, run_one_cell),
    ("Exporting a session of {} cells", 50, export),
]
