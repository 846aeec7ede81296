"""Jobs, in a real container."""

import errno
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from cellblock import Sandbox, errors
from commands import Command
from rescuing import await_rescue
from serving import TOKEN, serving
from waiting import eventually


def read_until(job, text):
    seen = []
    eventually(lambda: seen.append(job.read()) or text in "".join(seen), 60)
    return "".join(seen)


def codes(job):
    return [notice.code for notice in job.report.notices]


@pytest.mark.slow
def test_a_job_outlasts_every_idle_limit_and_its_callers_and_keeps_each_line(open_box, place):
    limits = {"timeout": 1, "idle_timeout": 1, "sweep_interval": 0.5, "gateway_idle_timeout": 1}
    open_box(**limits)
    # A new gateway has ten seconds of grace before it may end as idle.
    command = "for n in $(seq 130); do echo line $n; sleep 0.1; done; echo done > result"
    script = (
        "import os, sys; from cellblock import Sandbox\n"
        f"box = Sandbox(sys.argv[1], home=sys.argv[2], **{limits})\n"
        f"print(box.jobs.start({command!r}).id, flush=True); os._exit(0)"
    )
    arguments = [sys.executable, "-c", script, place["workspace"], place["home"]]
    job_id = subprocess.check_output(arguments, text=True).strip()
    with serving(place | limits) as first, Sandbox.connect(first.url, TOKEN) as box:
        assert read_until(box.jobs.get(job_id), "line 3\n").startswith("line 1\nline 2\n")
    with serving(place | limits) as second, Sandbox.connect(second.url, TOKEN) as box:
        eventually((place["workspace"] / "result").exists, 60)  # Nobody has asked for it.
        job = box.jobs.get(job_id)
        assert job.wait(10) and (job.exit_code, job.report.status) == (0, "ok")
        lines = "".join(f"line {n}\n" for n in range(1, 131))
        assert job.read() == box.artifacts.read(job.report.artifact) == lines


def test_another_process_reads_writes_and_kills_it_with_all_its_children(box, shared):
    job = box.jobs.start("setsid sleep 8881 & while read line; do echo got $line; done")
    cellblock = Command(shared)
    assert cellblock("job", "write", job.id, stdin=b"one\n")[0] == 0
    read_until(job, "got one\n")
    assert cellblock("job", "read", job.id)[:2] == (0, "got one\n")
    assert job.running and re.search(rf"{job.id} +running", cellblock("job", "list")[1])
    assert cellblock("job", "kill", job.id)[0] == 0
    assert (job.running, job.exit_code, job.report.status) == (False, 137, "cancelled")
    eventually(lambda: not box.exec(["pgrep", "-f", "sleep 888[1]"]).ok)
    with pytest.raises(errors.Conflict, match="has ended"):
        job.write("two\n")


def test_a_dev_server_answers_while_the_session_checkpoints_and_is_rescued(box, shared):
    (shared["workspace"] / "page.txt").write_text("served")
    started = box.tools.call("bash", {"command": "python -m http.server 8123", "background": True})
    job = box.jobs.get(started.response.id)
    read_until(job, "Serving HTTP")
    fetch = "curl -s localhost:8123/page.txt"
    assert box.bash(fetch).stdout == "served"
    box.run("x = 1")
    box.checkpoint("beside")
    box.run("x = 2")
    await_rescue(**shared)
    assert box.run("import os; os._exit(1)").state == "restored" and box.run("x").value == "2"
    box.restore("beside")
    assert box.run("x").value == "1" and box.bash(fetch).stdout == "served"
    assert "GET /page.txt" in box.tools.call("job", {"action": "read", "id": job.id}).text
    assert "has ended" in box.tools.call("job", {"action": "kill", "id": job.id}).text


def test_its_files_arrive_while_it_runs_and_its_artifacts_at_the_end(box, shared):
    job = box.jobs.start("echo early > early.txt; echo kept > $ARTIFACTS/a.txt; cat; printf 'né'")
    eventually((shared["workspace"] / "early.txt").exists)
    job.write(b"", close=True)
    assert job.wait(20) and job.read() == "né" and job.read() == ""
    assert [box.artifacts.read(each.id) for each in job.report.artifacts] == ["kept\n"]


def test_what_a_call_writes_beside_a_job_is_the_calls_in_the_history(box, shared):
    job = box.jobs.start(["cat"])
    job.write("followed\n")
    read_until(job, "followed")
    code = "touch beside; until [ -e crossed ]; do sleep 0.05; done"
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(box.bash, code)
        eventually((shared["workspace"] / "beside").exists)
        (shared["workspace"] / "crossed").touch()
        assert call.result().ok
    job.kill()
    assert "touch beside" in box.files.history()[0].summary


def test_cells_keep_their_session_busy_and_leave_it_their_variables(box, shared):
    with box.session("fitting") as session:
        session.run("start = 40")
        wait = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)"
        plot = "import matplotlib.pyplot as plt; plt.plot([1]); plt.show(); result = start + 2"
        job = session.start([wait, plot, "1 / 0", "result = 0"])
        read_until(job, "waiting\n")
        with pytest.raises(errors.Busy, match=job.id):
            session.run("1")
        assert [info.busy for info in box.sessions() if info.name == "fitting"] == [True]
        (shared["workspace"] / "go").touch()
        assert job.wait(60) and (job.exit_code, job.report.status) == (1, "error")
        assert "ZeroDivisionError" in job.read()
        assert [each.mime for each in job.report.artifacts] == ["image/png"]
        result = session.run("result")
        assert (result.value, result.state, result.call, result.notices) == ("42", "kept", 3, [])


def test_a_gateway_that_is_slow_to_answer_costs_a_job_nothing(open_box):
    box = open_box()
    session = box.session("fitting")
    job = session.start("import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.05)")
    backend = box._inner.transport.backend
    silent = mock.patch.object(backend, "health", return_value=None)
    with silent, pytest.raises(errors.Busy, match=job.id):
        session.run("1")
    box.exec(["touch", "/tmp/go"])
    assert job.wait(20) and job.report.status == "ok"


def test_cells_of_an_unnamed_session_outlive_their_sandbox(box, shared):
    with Sandbox(**shared) as leaving:
        wait = "import os, time\nwhile not os.path.exists('/tmp/left'): time.sleep(0.05)"
        job_id = leaving.start([wait, "print('second cell')"]).id
    box.exec(["touch", "/tmp/left"])
    job = box.jobs.get(job_id)
    assert job.wait(20) and (job.exit_code, job.read()) == (0, "second cell\n")


def test_the_files_of_cells_are_stored_though_their_kernel_ends_with_them(box, shared):
    save = "import os; open(os.environ['ARTIFACTS'] + '/{}', 'w').write('kept')".format
    box.run(save("earlier.txt"))
    with Sandbox(**shared, kernel_mode="per-call") as leaving:
        one_off = leaving.start(["import time; time.sleep(0.5)", save("a.txt")]).id
    for job in (box.jobs.get(one_off), box.start(save("a.txt"))):
        assert job.wait(20)
        [file] = job.report.artifacts
        assert (file.name, box.artifacts.read(file.id)) == ("a.txt", "kept")


def test_an_interrupt_stops_a_job_of_cells_and_a_crash_is_told(box, shared):
    job = box.start("kept = 1; print('began'); import time; time.sleep(600)")
    read_until(job, "began")
    box.interrupt()
    assert (job.running, job.report.status) == (False, "cancelled")
    assert box.run("kept").value == "1"
    await_rescue(**shared)
    job = box.start("kept = 2; import os; os._exit(1)")
    assert job.wait(20) and job.report.status == "died"
    after = box.run("kept")
    assert (after.value, after.state) == ("1", "restored")


def test_a_notebook_runs_as_a_job_with_parameters_and_keeps_an_edit(box, shared):
    box.notebooks.create("job.ipynb")
    wait = "import os, time\nprint(n)\nwhile not os.path.exists('edited'): time.sleep(0.05)"
    for source in (wait, "n * 2"):
        box.notebooks.edit("job.ipynb", "insert", content=source)
    job = box.notebooks.start("job.ipynb", parameters={"n": 21})
    read_until(job, "21\n")
    box.notebooks.edit("job.ipynb", "insert", content="A note", cell_type="markdown")
    (shared["workspace"] / "edited").touch()
    assert job.wait(30) and codes(job) == ["notebook_saved", "notebook_edited"]
    cells = json.loads((shared["workspace"] / "job.ipynb").read_text())["cells"]
    assert cells[1]["outputs"][0]["text"] == ["21\n"] and cells[3]["source"] == ["A note"]
    assert cells[2]["outputs"][0]["data"]["text/plain"] == ["42"]


@pytest.mark.parametrize("kind", ["command", "cells"])
def test_a_flood_is_stopped_at_the_limit_and_a_model_sees_its_end(shared, kind):
    with Sandbox(**shared, max_artifact_bytes="4m") as box:
        flood = "while True: print('y' * 99)"
        job = box.jobs.start(["python", "-c", flood]) if kind == "command" else box.start(flood)
        assert job.wait(60) and job.report.notices[0].fields == {"cause": "overflow"}
        answer = box.tools.call("job", {"action": "read", "id": job.id})
        assert len(answer.text) < 60_000 and "cursor=0" in answer.text
        assert f"artifact://{job.report.artifact}" in answer.text
        assert 2 << 20 < len(job.read()) <= 4 << 20


def test_a_job_has_its_own_time_limit_and_a_call_says_where_to_find_one(shared):
    with Sandbox(**shared, max_job_seconds=1) as box:
        job = box.jobs.start(["sleep", "600"], timeout=900)
        assert job.wait(20) and job.report.status == "timeout"
        assert codes(job) == ["timeout_clamped", "job_stopped"]
        [notice] = box.run("1", timeout=900).notices
        assert notice.code == "timeout_clamped" and "background" in notice


def test_too_many_jobs_and_an_unknown_id_get_clear_answers(shared):
    with Sandbox(**shared, max_jobs=1) as box:
        first = box.jobs.start(["cat"])
        for start in (lambda: box.jobs.start(["true"]), lambda: box.start("1")):
            with pytest.raises(errors.Busy, match="max_jobs"):
                start()
        assert [info.id for info in box.jobs.list() if info.status == "running"] == [first.id]
        first.kill()
        assert box.run("1").ok
        for unknown in ("0" * 16, "nonsense"):
            with pytest.raises(errors.NotFound, match="no job"):
                box.jobs.get(unknown)


def test_with_a_full_store_the_output_waits_in_the_sandbox(box):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("cellblock.artifacts.drafts.Draft.write", side_effect=full):
        job = box.jobs.start("echo precious")
        assert job.wait(20) and codes(job) == ["job_output_waiting"]
        assert "No space left" in job.report.text and job.report.artifact is None
    assert job.read() == box.artifacts.read(job.report.artifact) == "precious\n"


def test_stopping_the_gateway_ends_a_job_and_keeps_its_output(open_box):
    box = open_box()
    job = box.jobs.start("echo before; touch /tmp/printed; sleep 600")
    eventually(lambda: box.exec(["test", "-e", "/tmp/printed"]).ok)
    box.stop_gateway()
    assert job.read() == "before\n" and job.report.status == "died"
    assert job.report.notices[0].fields == {"cause": "gateway_ended"}


def test_a_server_that_stops_answers_those_who_wait_and_leaves_the_job_running(box, shared):
    job = box.jobs.start(["cat"])
    with ThreadPoolExecutor(1) as thread, ExitStack() as until_answered:
        with serving(shared) as server:
            remote = until_answered.enter_context(Sandbox.connect(server.url, TOKEN))
            waiting = thread.submit(remote.jobs.get(job.id).wait)
            remote.jobs.get(job.id).write("the wait has been sent\n")
            read_until(job, "sent")
        assert "The job goes on" in str(waiting.exception(60))
    assert job.running
    job.kill()


def test_a_job_stays_under_the_lists_that_it_was_started_with(open_box, place):
    wait = "import os, time\nwhile not os.path.exists('/tmp/go'): time.sleep(0.05)\nprint(6 * 7)"
    lax = open_box(preload=[])
    lax.notebooks.create("n.ipynb")
    lax.notebooks.edit("n.ipynb", "insert", content=wait)
    before = (place["workspace"] / "n.ipynb").read_bytes()
    strict = {**place, "preload": [], "review": ["n.ipynb"]}
    with Sandbox(**strict) as box:
        notebook = box.notebooks.start("n.ipynb").id
        command = box.jobs.start("echo kept; sleep 1; touch /tmp/go; cat").id
    job = lax.jobs.get(notebook)
    assert job.wait(60) and codes(job) == ["notebook_saved", "files_held"]
    assert (place["workspace"] / "n.ipynb").read_bytes() == before

    lax.stop_gateway()
    with pytest.raises(errors.Conflict, match="review"):
        lax.jobs.get(command)
    assert open_box(**strict).jobs.get(command).read() == "kept\n"


@pytest.mark.slow
def test_what_a_job_leaves_waits_for_a_controller_past_the_gateways_idle_timeout(open_box, place):
    limits = {"preload": [], "gateway_idle_timeout": 1}
    with Sandbox(**place, **limits) as leaving:
        job_id = leaving.jobs.start("sleep 2; echo kept > $ARTIFACTS/a.txt").id
    assert list(place["home"].glob("volumes/*/uncrossed"))  # Or the volume might be removed.
    box = open_box(**limits)
    never = time.monotonic() + 14  # A new gateway has ten seconds of grace.
    eventually(lambda: not box.gateway_status().running or time.monotonic() > never, 60)
    job = box.jobs.get(job_id)
    assert job.wait(20)
    assert [box.artifacts.read(each.id) for each in job.report.artifacts] == ["kept\n"]
