"""Code that was written as a script works in a cell, on our kernel and on a stock one."""

import math
import sys
import uuid

import pytest

from cellblock import Sandbox

MAIN = """
import asyncio
async def main(seconds=0.001):
    async with asyncio.timeout(60):
        return sum(await asyncio.gather(*(asyncio.sleep(seconds, n) for n in (3, 4))))
"""
RUNNERS = {
    "run": "def go(job): return asyncio.run(job)",
    "Runner": "def go(job):\n    with asyncio.Runner() as runner: return runner.run(job)",
    **{
        getter: f"def go(job):\n    loop = asyncio.{getter}(); asyncio.set_event_loop(loop)\n"
        "    try: return loop.run_until_complete(job)\n    finally: loop.close()"
        for getter in ("get_event_loop", "new_event_loop")
    },
}
TESTS = """
import unittest
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(1 + 1, {})
if __name__ == "__main__":
    unittest.main()"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIRTUAL_ENV", sys.prefix)
        with Sandbox(**place, backend="local") as box:
            yield box
            box.stop_gateway()


@pytest.fixture(params=["box", pytest.param("local", marks=pytest.mark.slow)])
def session(request):
    with request.getfixturevalue(request.param).session() as session:
        yield session


@pytest.fixture
def module():
    return f"fees_{uuid.uuid4().hex}"


@pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)
def test_a_cell_runs_a_loop_beside_await_and_a_timeout_stops_it(session, runner):
    session.run([MAIN, runner]).raise_for_status()
    assert session.run("go(main())").value == "7"
    result = session.run("""
others = [asyncio.create_task(main()) for _ in range(3)]
await asyncio.sleep(0)
await main() + go(main()) + sum(await asyncio.gather(*others))""")
    assert result.text == "35\n"
    result = session.run("go(main(60))", timeout=1)
    assert (result.status, result.state) == ("timeout", "kept")
    going_on = "[task for task in asyncio.all_tasks() if task.get_coro().__name__ == 'main']"
    assert session.run(f"await main(), {going_on}").value == "(7, [])"


def test_a_loop_inside_a_cell_s_loop_is_refused_as_in_a_script(session):
    code = "async def outer(): asyncio.new_event_loop().run_forever()\nasyncio.run(outer())"
    assert "another loop is running" in session.run([MAIN, code]).error.value


def test_a_restored_kernel_runs_loops(box):
    box.run([MAIN, RUNNERS["get_event_loop"], "go(main()), asyncio.run(main())"])
    box.checkpoint("looped")
    box.restore("looped")
    assert box.run("go(main()), asyncio.run(main()), await main()").value == "(7, 7, 7)"


def test_a_clean_exit_ends_its_cell_as_a_success(session):
    for ending in ("sys.exit(0)", "sys.exit()", "exit()", "await asyncio.sleep(0); quit(False)"):
        result = session.run([f"import asyncio, sys\nx = 1\n{ending}\nx = 2", "x"])
        assert (result.status, result.value, result.notices) == ("ok", "1", [])
        assert "Exit" not in result.text
    for code in (3, "no data"):
        result = session.run(f"sys.exit({code!r})")
        assert (result.error.name, result.text) == ("SystemExit", f"SystemExit: {code}\n")


def test_a_forked_child_exits_with_its_code(box):
    box.run("import os, sys\nif not (child := os.fork()): sys.exit(3)")
    assert box.run("os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])").value == "3"


def test_unittest_s_main_passes_and_fails(session):
    passing, failing = session.run(TESTS.format(2)), session.run(TESTS.format(3))
    assert passing.ok and "Ran 1 test" in passing.text
    assert not failing.ok and "2 != 3" in failing.text


def test_argparse_finds_no_arguments(session):
    parser = "import argparse\np = argparse.ArgumentParser(); p.add_argument('-n', default=5)"
    assert session.run([parser, "p.parse_args().n"]).value == "5"
    assert session.run("p.parse_args(['--help'])").ok
    assert session.run("p.parse_args(['--wrong'])").error.value == "2"


def test_the_script_is_in_the_session_s_folder(session):
    code = "import os, pathlib; pathlib.Path(__file__).parent == pathlib.Path.cwd()"
    assert session.run(code).value == session.run(["%reset -f", code]).value == "True"


def test_what_a_child_python_printed_outlasts_a_timeout(session):
    job = """python3 -c 'print("batch", 1); import time; time.sleep(60)'"""
    result = session.bash(job, timeout=2)
    assert result.text.startswith("batch 1\nCommand was stopped\n\nCommand timed out after 2 s")
    for code in (f"!{job}", f"run({job!r})"):
        result = session.run(code, timeout=2)
        assert (result.status, result.stdout) == ("timeout", "batch 1\n")
        assert "File " not in result.text


def test_what_a_living_worker_printed_is_in_the_result(box):
    result = box.run("""
import concurrent.futures, multiprocessing
pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
pool.submit(print, "from the worker").result()""")
    assert result.text == "from the worker\n"


def stale(result):
    return [notice for notice in result.notices if notice.code == "stale_module"]


def test_an_edited_module_gets_a_notice_whose_cure_works(session, module):
    session.run(f"write('{module}.py', 'RATE = 5'); import {module}")
    assert stale(session.run(f"write('{module}.py', 'RATE = 5')")) == []
    [notice] = stale(session.run(f"write('{module}.py', 'RATE = 6')"))
    assert (notice.code, notice.fields["module"]) == ("stale_module", module)
    assert stale(session.run("1 + 1")) == []
    assert stale(session.run(f"import {module}; {module}.RATE")) == [notice]
    result = session.run([notice.split("`")[3], f"{module}.RATE"])
    assert (result.value, stale(result)) == ("6", [])


def test_a_module_that_the_host_edits_gets_the_notice(box, module):
    box.files.put(f"{module}/rates.py", "RATE = 5\n")
    box.run(f"from {module}.rates import RATE").raise_for_status()
    box.files.put(f"{module}/rates.py", "RATE = 500\n")
    [notice] = stale(box.run("RATE"))
    assert notice.fields == {"module": f"{module}.rates", "path": f"/workspace/{module}/rates.py"}


def test_a_test_file_that_pytest_imported_gets_the_notice(box, module):
    box.files.put(f"test_{module}.py", "def test_it(): pass\n")
    box.run(f"import pytest; pytest.main(['-p', 'no:cacheprovider', 'test_{module}.py'])")
    [notice] = stale(box.run(f"replace('test_{module}.py', 'pass', '1 / 0')"))
    assert notice.fields["module"] == f"test_{module}"


@pytest.mark.parametrize("module", ["auto", "autonotebook", "notebook"])
def test_a_progress_bar_is_text(box, module):
    result = box.run(f"from tqdm.{module} import tqdm, trange\nfor _ in tqdm(trange(3)): pass")
    assert result.ok and "100%" in result.text and "Warning" not in result.text


def test_json_keeps_nan_and_infinity(box):
    result = box.run("from IPython.display import JSON; JSON([float('nan'), -1e999, None])")
    [[nan, *others]] = result.json_outputs
    assert math.isnan(nan) and others == [-math.inf, None]


def test_json_that_is_nested_deep_is_kept_or_gets_a_notice(box):
    result = box.run("""
deep = []
for _ in range(400): deep = [deep]
display({"application/json": deep}, raw=True)""")
    assert result.json_outputs or result.artifacts or result.notices
