"""The paths that code writes to out of habit, and the host's locale and time zone."""

import secrets
import shutil
from importlib import resources

import pytest

from cellblock import Sandbox
from waiting import eventually


@pytest.mark.parametrize("folder", ["/tmp", "/home/user", "~"])
def test_a_habitual_folder_can_be_written_listed_and_run_from_by_every_session(box, folder):
    name = secrets.token_hex(4)
    with box.session() as first:
        assert first.bash(f"cd {folder} && echo 'echo hi' > {name} && chmod +x {name}").ok
    assert box.bash(f"cd {folder} && ./{name} && ls | grep -c {name}").stdout == "hi\n1\n"


def test_the_home_folder_is_the_same_by_every_route(box):
    assert box.run("import pathlib; str(pathlib.Path.home())").value == "'/home/user'"
    assert box.bash("echo ~user $USER").stdout == "/home/user user\n"


def test_the_habitual_folders_are_bounded(box):
    sizes = box.bash("df --output=size -h /tmp ~ $TMPDIR").stdout.split()[1:]
    assert sizes == ["1.0G"] * 3


def test_mnt_data_is_the_workspace(box, shared):
    name = secrets.token_hex(4)
    result = box.bash(f"echo hi > /mnt/data/{name}; cat {name}; find /mnt/data -name {name}")
    assert result.stdout == f"hi\n/mnt/data/{name}\n"
    assert (shared["workspace"] / name).read_text() == "hi\n"


def test_the_hosts_tools_take_mnt_data_for_the_workspace(box, shared):
    name = secrets.token_hex(4)
    assert box.files.put(f"/mnt/data/{name}/a", "hi\n").path == f"{name}/a"
    assert "+hi" in box.files.diff(path=f"/mnt/data/{name}/a")
    with box.session(cwd=f"/mnt/data/{name}") as session:
        assert session.bash("cat a").stdout == "hi\n"
    box.notebooks.create(f"/mnt/data/{name}/n.ipynb")
    assert (shared["workspace"] / name / "n.ipynb").exists()
    assert "/mnt/data" in box.tools.definitions()[0]["description"]


def test_mnt_data_hides_what_the_workspace_does(open_box, place):
    (place["workspace"] / ".env").write_text("KEY=secret")
    result = open_box(preload=[]).bash("ls -d /mnt/data; cat /mnt/data/.env")
    assert result.stdout == "/mnt/data\n"


def test_mounts_may_put_something_else_at_mnt_data(open_box, place, tmp_path):
    (place["workspace"] / "mine").touch()
    (tmp_path / "sets").mkdir()
    (tmp_path / "sets/theirs").touch()
    box = open_box(preload=[], mounts=[f"{tmp_path}/sets:/mnt/data"])
    assert box.bash("ls /mnt/data; ls /workspace").stdout == "theirs\nmine\n"
    assert [file.path for file in box.files.list("/mnt/data")] == ["/mnt/data/theirs"]
    assert "/mnt/data" not in box.tools.definitions()[0]["description"]


def test_the_root_can_be_listed(box):
    assert box.run("import os; {'tmp', 'workspace'} <= {*os.listdir('/')}").value == "True"


def test_the_standard_streams_can_be_opened_by_name(box):
    result = box.bash("echo out > /dev/stdout; echo err | tee /dev/stderr >> /dev/fd/1")
    assert (result.stdout, result.stderr) == ("out\nerr\n", "err\n")
    result = box.run("import pandas; pandas.DataFrame({'a': [1]}).to_csv('/dev/stdout')")
    assert result.stdout == ",a\n0,1\n"


def test_pip_installs_for_the_user_but_in_a_virtualenv_into_that(box):
    name = f"own{secrets.token_hex(4)}"
    result = box.bash(
        f"""
        set -e; cd $TMPDIR; mkdir {name}-1.dist-info; touch {name}.py {name}-1.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: {name}\nVersion: 1\n' > {name}-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > {name}-1.dist-info/WHEEL
        zip -qr {name}-1-py3-none-any.whl {name}*; rm -r {name}.py {name}-1.dist-info
        python -m venv --without-pip venv
        pip --python venv/bin/python install -q --no-index *.whl; pip install -q --no-index *.whl
        for python in venv/bin/python python; do $python -c 'import {name}; print({name})'; done
        """,
        timeout=120,
    )
    in_the_virtualenv, for_the_user = result.stdout.splitlines()
    assert "/venv/lib/" in in_the_virtualenv and "/packages/lib/" in for_the_user


def test_what_code_installed_outlasts_the_gateway_and_what_is_in_tmp_does_not(open_box):
    box = open_box(preload=[])
    site = "$(python -m site --user-site)"
    assert box.bash(f"mkdir -p {site}; echo 'answer = 42' > {site}/kept.py; touch /tmp/a ~/a").ok
    box.stop_gateway()
    assert box.run("import kept; kept.answer").value == "42"
    assert box.bash("find /tmp ~ -name a").stdout == ""


@pytest.mark.parametrize("last_words", ["pass", "import os; os._exit(1)"])
def test_shared_memory_is_freed_with_its_owner(box, last_words):
    filler = f"/dev/shm/{secrets.token_hex(4)}"
    with box.session() as greedy:
        assert "No space left" in greedy.bash(f"mkdir {filler}; cat /dev/zero > {filler}/a").text
        greedy.run(last_words)

    def is_freed():
        with box.session() as later:
            return later.bash(f"test ! -e {filler} && head -c 50M /dev/zero > /dev/shm/more").ok

    eventually(is_freed)


def test_shared_memory_outlasts_a_restore_and_the_end_of_another_session(box):
    file = f"/dev/shm/{secrets.token_hex(4)}"
    box.bash(f"echo mine > {file}")
    box.checkpoint("kept")
    box.restore("kept")
    with box.session() as other:  # Its end makes the gateway look for abandoned files.
        other.run("1")
    assert box.bash(f"cat {file}").stdout == "mine\n"


@pytest.fixture
def on_a_host_with(shared, monkeypatch):
    for name in ("LANG", "LC_ALL", "LC_CTYPE", "LC_TIME", "TZ"):
        monkeypatch.delenv(name, raising=False)

    def run(variables, command, code):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with Sandbox(**shared) as box:
            return box.bash(command).text, box.run(code).text

    return run


@pytest.mark.parametrize(
    ("variables", "march"),
    [
        ({"LANG": "en_US.UTF-8"}, "March"),
        ({"LANG": "de_DE.utf8"}, "März"),
        ({"LANG": "en_US.UTF-8", "LC_TIME": "fr_CA.UTF-8", "LC_ALL": ""}, "mars"),
        ({"LC_CTYPE": "UTF-8"}, "March"),  # These two are from macOS.
        ({"LANG": "de_US.UTF-8"}, "März"),
        ({"LC_ALL": "zz_ZZ.UTF-8"}, "March"),
    ],
)
def test_the_hosts_locale_holds(on_a_host_with, variables, march):
    in_bash, in_python = on_a_host_with(
        variables,
        "printf señal | wc -m; echo ÄPFEL | grep -ic äpfel; date -d 2024-03-01 +%B",
        "import calendar, locale; locale.setlocale(locale.LC_ALL, '')\n"
        "print(calendar.month_name[3])",
    )
    assert (in_bash, in_python) == (f"5\n1\n{march}\n", f"{march}\n")


@pytest.mark.parametrize(
    "zone",
    [
        "America/New_York",
        "US/Eastern",
        ":posix/US/Eastern",
        "EST5EDT,M3.2.0,M11.1.0",
        ":{}/link",
        "{}/copy",
    ],
)
def test_the_hosts_time_zone_holds(on_a_host_with, tmp_path, zone):
    new_york = resources.files("tzdata") / "zoneinfo/America/New_York"
    (tmp_path / "link").symlink_to(new_york)
    shutil.copy(new_york, tmp_path / "copy")
    in_bash, in_python = on_a_host_with(
        {"TZ": zone.format(tmp_path)},
        "date -d @1720000000 +%H%Z",
        "import time; print(time.strftime('%H%Z', time.localtime(1720000000)))",
    )
    assert in_bash == in_python == "05EDT\n"
