"""What a result says of a session is so, with a real gateway."""

import pytest

from cellblock.backends.docker.engine import engine
from cellblock.backends.provisioner import GatewayRecord
from cellblock.errors import Conflict, NotFound
from waiting import eventually


def await_rescue(box):
    """Until the gateway has tried to copy what the last call left."""

    async def is_due():
        kernels = await box._inner.transport.backend.gateway.all_kernels()
        return any(kernel.is_rescue_due for kernel in kernels.values())

    eventually(lambda: not box._bridge.wait_for(is_due))


def test_a_rescue_counts_the_calls_that_it_undid_and_shows_them(box):
    assert box.run("balance = 100").call == 1
    await_rescue(box)
    # With a thread there is no new copy, however slowly the calls come.
    box.run("import threading; threading.Thread(target=threading.Event().wait).start()")
    assert [box.run("balance -= 10").call for _ in range(5)] == [3, 4, 5, 6, 7]
    crashed = box.run("import os; os._exit(1)")
    [notice] = [each for each in crashed.notices if each.code == "variables_restored"]
    assert notice.fields == {"cause": "died", "after_call": 1, "calls_undone": 6}
    assert "That undid what 6 calls" in crashed.text and "call 7: balance -= 10" in crashed.text
    assert box.run("balance").value == "100"


def test_a_ninth_checkpoint_can_be_taken_once_one_is_deleted(box):
    for number in range(8):
        box.checkpoint(f"c{number}")
    with pytest.raises(Conflict, match="Delete one"):
        box.checkpoint("ninth")
    box.delete_checkpoint("c3")
    box.checkpoint("ninth")
    with pytest.raises(NotFound):
        box.restore("c3")


def test_a_restore_brings_back_the_env_of_its_checkpoint(box):
    first, second = (box.session("envs", env={"MODE": mode}) for mode in "AB")
    with first:
        first.checkpoint("a")
        second.run("1", reset=True)
        second.restore("a")
        assert first.run("import os; os.environ['MODE']").value == "'A'"
        with pytest.raises(Conflict, match="another env"):
            second.run("1")


def test_files_in_artifacts_arrive_whatever_their_mode_and_though_the_kernel_dies(box):
    result = box.run(
        "import os; os.chdir(os.environ['ARTIFACTS']); os.mkdir('private', 0o700)\n"
        "open('private/a.txt', 'w').write('kept'); os.chmod('private/a.txt', 0o600)\n"
        "os.symlink('/etc/passwd', 'link'); os.mkfifo('pipe'); os._exit(1)"
    )
    assert result.status == "died" and [file.name for file in result.artifacts] == ["private/a.txt"]
    assert box.artifacts.read(result.artifacts[0].id) == "kept"


def test_a_first_cell_that_was_sent_again_keeps_its_artifacts(open_box):
    box = open_box(rescue=False)
    box.run("import os, threading; threading.Timer(0.05, os._exit, [1]).start()")
    [session] = box._inner.transport.sessions.pool._kept
    eventually(lambda: session.kernel.connection.death)
    session.kernel.connection.death = None  # As if the news were still on its way.
    result = box.run("import os; open(os.environ['ARTIFACTS'] + '/a.txt', 'w').write('x')")
    assert (result.status, result.state) == ("ok", "lost")
    assert [file.name for file in result.artifacts] == ["a.txt"]


def test_a_growing_file_is_stored_once_and_a_rewritten_one_keeps_its_versions(box, tmp_path):
    box.run("import os; log = os.environ['ARTIFACTS'] + '/grows.log'")
    grown = [box.run(f"open(log, 'a').write('line {n}\\n')").artifacts[0] for n in range(3)]
    folder = box._inner.transport.store.folder
    assert len({(folder / artifact.id).stat().st_ino for artifact in grown}) == 1
    assert box.run("1").artifacts == []
    [rewritten] = box.run("open(log, 'w').write('something else entirely\\n')").artifacts
    assert box.artifacts.read(grown[0].id) == "line 0\n"
    assert box.artifacts.download(grown[1].id, tmp_path / "a").read_text() == "line 0\nline 1\n"
    assert box.artifacts.read(grown[2].id) == "line 0\nline 1\nline 2\n"
    assert box.artifacts.read(rewritten.id) == "something else entirely\n"


@pytest.mark.parametrize("padding", [0, 900_000], ids=["short", "more than a socket holds"])
def test_a_paused_container_is_reported_at_the_deadline_and_left_alone(open_box, padding):
    box = open_box()
    box.warm_up()
    box.run("kept = 1")
    container = GatewayRecord.read(box._inner.transport.backend.folder).handle
    with engine() as docker:
        docker.pause(container)
        try:
            result = box.run("import time; time.sleep(60) #" + "." * padding, timeout=1)
        finally:
            docker.unpause(container)  # This fails if the container has been replaced.
    codes = [notice.code for notice in result.notices]
    assert codes == ["timeout", "run_longer", "gateway_silent", "files_not_in_step"]
    after = box.run("kept")
    assert [notice.code for notice in after.notices] == ["call_cut_off"], after.text
    assert after.value == "1"


def test_a_result_arrives_though_the_workspace_was_moved_while_its_code_ran(open_box, place):
    box, workspace = open_box(), place["workspace"]
    moved = workspace.with_name("moved")
    events = box.stream("print('begun'); open('made', 'w').close(); import time; time.sleep(60)")
    next(event for event in events if event.kind == "chunk")
    workspace.rename(moved)
    try:
        box.interrupt()
        *_, result = events
    finally:
        moved.rename(workspace)
    assert (result.status, result.stdout) == ("cancelled", "begun\n")
