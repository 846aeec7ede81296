"""The shortcut that the sandbox's shell takes for plain Python changes nothing."""

import subprocess
import sys
from pathlib import Path

# An IPython shell takes over `__main__` and the exit hooks, so it gets a process of its own.
SCRIPT = """
import random
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from cellblock_gateway.kernel.shell import Shell

PIECES = [
    *("x", "print(1)", "ls", "cd", "exit", "time", "é", "x.y", "In [1]: ", ">>> ", "... ", "# no"),
    *(" = ", "=", " % ", "%pwd", "%%time", "!ls", "!=", "?", ",", ";", "/", "(", ")"),
    *("'''", "if x:"),
    *("\\n", "\\n", "\\n", " ", "    ", "\\\\\\n", "\\r\\n", "\\f"),
]
shell = Shell.instance(config=Config(HistoryManager={"enabled": False}))
choose, shortcuts = random.Random(0), 0

def outcome(transform, cell):
    try:
        return transform(shell, cell).rstrip()
    except Exception as error:
        return type(error)

for _ in range(5000):
    cell = "".join(choose.choices(PIECES, k=choose.randint(1, 6)))
    ours, stock = (outcome(kind.transform_cell, cell) for kind in (Shell, InteractiveShell))
    # Where the stock one fails, so does the compiler, with the same kind of error.
    assert ours == stock or issubclass(stock, SyntaxError), (cell, ours, stock)
    shortcuts += shell.is_plain_python(cell)
print(shortcuts)
"""


def test_a_cell_is_transformed_as_ipython_would(tmp_path):
    sources = Path(__file__).parents[2] / "images/gateway"
    environment = {"PYTHONPATH": str(sources), "HOME": str(tmp_path), "PYTHONUTF8": "1"}
    assert int(subprocess.check_output([sys.executable, "-Bc", SCRIPT], env=environment)) > 200
