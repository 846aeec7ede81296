"""Our kernels, however they came to be, give the outputs of a stock ipykernel in the same image."""

import base64
import hashlib
import io
import json
import re

import nbformat
import PIL.Image
import pytest
from nbformat import v4

from cellblock import Sandbox

pytestmark = pytest.mark.slow

# The order matters: the first cells look at libraries that no cell has used yet.
CELLS = [
    "import sys; was_preloaded = 'pandas' in sys.modules",
    # What libraries decide as they are imported.
    "import matplotlib as mpl, matplotlib.pyplot as plt, numpy as np, pandas as pd",
    "pd.describe_option()",
    "{key: dict.get(mpl.rcParams, key) for key in mpl.rcParams}, plt.isinteractive()",
    "np.get_printoptions(), np.geterr()",
    "mpl.figure.Figure()",
    "pd.DataFrame([['Harbour Foods'] * 7], columns=[f'a_long_name_{n}' for n in range(7)])",
    "print(pd.DataFrame(np.arange(3000).reshape(100, 30)))",
    "pd.Series(pd.date_range('2020', periods=3, tz='Asia/Tokyo')).to_frame().info()",
    "import plotly.io; plotly.io.renderers.default",
    "import plotly.graph_objects as go; go.Figure(go.Bar(y=[1, 2])).show()",
    "import sympy; sympy.sqrt(8) / sympy.Symbol('x')",
    # Figures.
    "x = np.linspace(0, 7, 50); plt.plot(x * 1e9); plt.title('a\\nb'); plt.ylabel('$x^2$');",
    "plt.isinteractive(), mpl.get_backend(), plt.get_fignums()",
    "figure, axes = plt.subplots(2, layout='constrained'); axes[1].hist(x); plt.show(); print(1)",
    "figure",
    "import seaborn as sns; sns.set_theme(); sns.heatmap(np.outer(x[:4], x[:4]), annot=True);",
    "%config InlineBackend.figure_format = 'retina'\nplt.plot(x);",
    "mpl.use('Agg'); plt.plot(x); plt.show(); plt.close()",
    "%matplotlib inline\nplt.plot(x);",
    # The interpreter.
    "import asyncio, decimal, locale, logging, os, pickle, signal, threading, warnings",
    "__name__, __doc__, __package__, __spec__, hasattr(sys.modules['__main__'], '__file__')",
    "sys.getrecursionlimit(), sys.getswitchinterval(), sys.get_int_max_str_digits(), __debug__",
    "import gc; gc.isenabled(), gc.get_threshold()",
    "sys.getfilesystemencoding(), locale.getpreferredencoding().lower(), locale.setlocale(0)",
    "sys.stdout.isatty(), sys.stdin.isatty(), sys.stdin.read(), sys.stdout.encoding.lower()",
    "threading.current_thread().name, asyncio.get_running_loop().is_running()",
    "signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGCHLD), signal.getsignal(13)",
    "logging.root.handlers, logging.root.level, logging.warning('careful')",
    "warnings.warn('old', DeprecationWarning); np.float64(1) / 0",
    "decimal.getcontext().prec = 50",
    "decimal.Decimal(1) / 3",
    "class Point: pass\ntype(pickle.loads(pickle.dumps(Point())))",
    "def double(n):\n    '>>> double(2)\\n4'\n    return 2 * n",
    "import doctest, inspect, multiprocessing; doctest.testmod(), inspect.getsource(double)",
    "with multiprocessing.Pool(1) as pool: print(pool.map(double, [4]))",
    "import joblib; joblib.Parallel(2)(joblib.delayed(double)(n) for n in (1, 2))",
    "os.makedirs('lib', exist_ok=True); open('lib/moved.py', 'w').close(); os.chdir('lib')",
    "import moved; os.chdir('..')",
    "task = asyncio.create_task(asyncio.sleep(0, 'later'))",
    "await task",
    # Errors.
    *("1 / 0", "sys.last_value", "x y", "  1 +\n1", "raise KeyboardInterrupt"),
    *("warnings.filterwarnings('ignore', 'To exit')", "sys.exit(0)", "sys.exit(2)"),
    # IPython's own.
    *("7", "_, __", "8;", "In[1], _i", ">>> 1 + 1", "  2 + 2", "", "# no code", "double?", "pwd"),
    "shell = type(get_ipython()); shell.__module__, shell.__name__",
    "magics = get_ipython().magics_manager; sorted({*magics.magics['line'], *magics.lazy_magics})",
    *("!echo {x[0]}", "lines = !printf 'a\\nb'\nlines", "%%bash\necho hi", "%env COLOUR=red"),
    *("%%capture heard\nprint(1); display(2)", "heard.stdout, heard.outputs[0].data"),
    *("%%writefile script.py\nprint(__name__, __file__)", "%run script.py", "%rm script.py"),
    "%who_ls function",
    *("n = 5\n%store n", "del n\n%store -r n\nn", "%precision 2\n1 / 3", "%load_ext autoreload"),
    "%config InteractiveShell.ast_node_interactivity = 'all'",
    "1\n2",
    "from IPython.display import HTML, JSON, Markdown, clear_output",
    "display(HTML('<b>a</b>'), Markdown('*b*'), JSON({'a': [1.5, None]}), metadata={'m': 1})",
    "handle = display('old', display_id=True); handle.update('new')",
    "print('gone'); clear_output(); print('kept')",
    "import nest_asyncio2; nest_asyncio2.apply(); asyncio.run(asyncio.sleep(0, 'nested'))",
    "await asyncio.sleep(0, 'still')",
]
STOCK = """
import nbclient, nbformat, sys
for path in sys.argv[1:]:
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, kernel_name="python3", allow_errors=True)
    nbformat.write(notebook, f"stock-{path}")"""
NOTEBOOKS = [
    *("Check History in Memory", "Clear Output", "Error", "Factorials", "Inline Image"),
    *("Other Comms", "SVG", "Unicode", "update-display-id"),
]
# Addresses, times, and the folder in the names of cells' files.
INCIDENTAL = re.compile(r"0x[0-9a-f]+|\d{4}-\d\d-\d\dT[\d:.]+|/[\w/.-]*ipykernel_\d+/")


def put(box, name, sources):
    cells = [v4.new_code_cell(code, metadata={"tags": ["raises-exception"]}) for code in sources]
    box.files.put(name, nbformat.writes(v4.new_notebook(cells=cells)))


def run_in_stock(box, names):
    box.files.put("run_in_stock.py", STOCK)
    with box.session() as session:
        session.bash(f"python3 run_in_stock.py {' '.join(names)}", timeout=150).raise_for_status()


def outputs(box, name):
    """For each cell: its code, its count, what it printed on each stream, and its other outputs."""
    cells = []
    for cell in nbformat.reads(box.files.get(name).decode(), 4).cells:
        said = {"stdout": "", "stderr": "", "others": []}
        for output in cell.outputs:
            output.pop("traceback", None)
            if "image/png" in output.get("data", {}):
                picture = PIL.Image.open(io.BytesIO(base64.b64decode(output.data["image/png"])))
                output.data["image/png"] = hashlib.sha256(picture.tobytes()).hexdigest()
            if output.output_type == "stream":
                said[output.name] += output.text.replace("\r\n", "\n")  # Stock `!` has a terminal.
            else:
                said["others"].append(output)
        text = INCIDENTAL.sub("", json.dumps(said, sort_keys=True))
        cells.append((cell.source, cell.execution_count, text))
    return cells


def differences(box, name, session=None):
    box.notebooks.run(name, output="ours.ipynb", session=session)
    pairs = zip(outputs(box, "ours.ipynb"), outputs(box, f"stock-{name}"), strict=True)
    return [(ours, stock) for ours, stock in pairs if ours != stock]


@pytest.fixture(scope="module")
def compared(image, tmp_path_factory):
    """A gateway whose very first kernel is the session `first`, and stock outputs of `CELLS`."""
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    preload = ["numpy", "pandas", "matplotlib.pyplot", "joblib", "plotly.io", "seaborn", "sympy"]
    with Sandbox(**place, preload=preload, max_sessions=8) as box:
        box.session("first").bash("true")
        put(box, "cells.ipynb", CELLS)
        run_in_stock(box, ["cells.ipynb"])
        yield box
        box.stop_gateway()


@pytest.mark.parametrize("kind", ["first", "preloaded", "forked", "new-interpreter"])
def test_cells_give_what_they_give_in_a_stock_kernel(compared, kind):
    if kind == "forked":
        with compared.session() as origin:
            origin.bash("true")
            origin.fork(kind)
    elif kind == "new-interpreter":
        compared.session(kind, env={"PYTHONHASHSEED": "1"}).bash("true")
    assert differences(compared, "cells.ipynb", kind) == []
    assert compared.session(kind).run("print(was_preloaded)").stdout == (
        f"{kind in ('preloaded', 'forked')}\n"
    )
    compared.session(kind).close()


def test_real_notebooks_give_what_they_give_in_a_stock_kernel(compared, test_data):
    samples = test_data / "notebooks/nbclient"
    compared.files.put("python.png", (samples / "python.png").read_bytes())
    names = [f"{number}.ipynb" for number in range(len(NOTEBOOKS))]
    for name, sample in zip(names, NOTEBOOKS, strict=True):
        cells = nbformat.read(samples / f"{sample}.ipynb", 4).cells
        put(compared, name, [cell.source for cell in cells if cell.cell_type == "code"])
    run_in_stock(compared, names)
    assert [pair for name in names for pair in differences(compared, name)] == []


def test_the_first_kernel_can_be_interrupted_while_libraries_are_preloaded(open_box):
    box = open_box(preload=["statsmodels.api", "sklearn.ensemble", "seaborn", "sympy", "nltk"])
    result = box.run("import time; time.sleep(60)", timeout=1)
    assert (result.status, result.state) == ("timeout", "kept")
