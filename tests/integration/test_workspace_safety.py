"""The lists, the history and undo, as code in a real container meets them."""

import json
import os
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cellblock import Sandbox
from cellblock.errors import Conflict, Refused
from projects import PRIVATE_KEY, commit, git, make, snapshot

SECRETS = """
    .env api/.env .ENV-prod .env~ .dev.vars .streamlit/secrets.toml credentials.json token.json
    client_secret_1.json terraform.tfstate prod.tfvars .kube/config .docker/config.json .pgpass
    .my.cnf .databrickscfg kaggle.json .ssh/id_rsa config.yml notes.txt
"""
SECRET_CONTENTS = {
    "deploy": PRIVATE_KEY + "hunter2",
    "project-1a2b.json": json.dumps({"type": "service_account", "private_key": "hunter2"}),
    ".mcp.json": json.dumps({"env": {"API_KEY": "hunter2hunter2"}}),
}
INNOCENT = ["answers.key", "id_rsa_analysis.py", ".env.example"]


def codes(result):
    return {notice.code for notice in result.notices}


def save_as_an_editor_does(path, text, draft="draft"):
    path.with_name(draft).write_text(text)
    os.replace(path.with_name(draft), path)


@pytest.fixture(scope="module")
def project(image, tmp_path_factory):
    """A git project, and a sandbox on it. The tests share both, and use names of their own."""
    place = {name: tmp_path_factory.mktemp(name) for name in ("workspace", "home")}
    root = place["workspace"]
    commit(root, "app/main.py", "AGENTS.md", ".github/ci.yml", "raw/a.csv", *INNOCENT)
    git(root, "config", "core.hooksPath", "tools/hooks")
    git(root, "remote", "add", "origin", "https://me:hunter2@example.org/a.git")
    make(root, *SECRETS.split(), text="hunter2")
    for name, text in SECRET_CONTENTS.items():
        make(root, name, text=text)
    lists = {"read_only": ["raw"], "hide": ["config.{yml,yaml}", "notes.txt "]}
    with Sandbox(**place, **lists, preload=[]) as box:
        box.root, box.home = root, place["home"]
        yield box
        box.stop_gateway()


def test_secrets_read_as_empty_and_innocent_files_do_not(project):
    assert project.bash("grep -r hunter2 . ; ls .ssh").stdout == ""
    assert project.bash(f"cat {' '.join(INNOCENT)}").stdout == "print(1)\n" * 3
    assert project.bash("git log --format=%s").stdout.endswith("Work\n")
    [python] = [tool for tool in project.tools.definitions() if tool["name"] == "python"]
    assert '".env"' in python["description"]


def test_nothing_that_the_host_does_costs_a_session_its_variables(project):
    root = project.root
    project.run("x = 1; open('/packages/installed', 'w').close()")
    actions = [
        lambda: save_as_an_editor_does(root / ".env", "hunter2"),
        lambda: save_as_an_editor_does(root / "api/.env", "hunter2"),
        lambda: save_as_an_editor_does(root / "AGENTS.md", "print(1)\n"),
        lambda: make(root, ".env.swp", text="hunter2"),
        lambda: make(root, "later/deep/.env", text="hunter2"),
        lambda: make(root, ".venv/pyvenv.cfg", ".venv/bin/python"),
        lambda: make(root, ".vscode/settings.json"),
        lambda: (git(root, "switch", "-c", "b"), git(root, "rm", "-r", ".github")),
        lambda: (git(root, "commit", "-m", "No CI"), git(root, "switch", "main")),
        lambda: git(root, "gc"),
        lambda: (root / ".env.swp").unlink(),
        lambda: (root / "later").rename(root / "renamed"),
    ]
    for action in actions:
        action()
        result = project.run("open('/packages/installed'); x, run('grep -r hunter2 . || :').stdout")
        assert (result.value, result.state) == ("(1, '')", "kept"), result.text


READER = """
import os
seen = set()
print('reading', flush=True)
while not os.path.exists('watched/stop'):
    for folder, _, names in os.walk('watched'):
        for name in names:
            try:
                if b'hunter2' in open(f'{folder}/{name}', 'rb').read():
                    seen.add(f'{folder}/{name}')
            except OSError:
                pass
sorted(seen), sorted(os.listdir('watched/0'))
"""


def test_no_secret_reaches_the_volume_while_a_cell_reads_in_a_loop(project):
    watched = project.root / "watched"
    make(watched, "ordinary", text="hunter2")  # To show that the reader would notice.
    is_over = threading.Event()

    def keep_passes_coming():
        with project.session() as other:
            while not is_over.is_set():
                other.run("1")

    with project.session() as reader:
        events = reader.stream(READER, timeout=90)
        next(event for event in events if event.kind == "chunk")
        (calls := threading.Thread(target=keep_passes_coming)).start()
        try:
            for folder in (watched / str(number) for number in range(25)):
                make(folder, ".env", text="hunter2")
                make(folder, "key", text=PRIVATE_KEY + "hunter2")
                save_as_an_editor_does(folder / "token.json", "hunter2", draft="tmp1a2b3c")
                save_as_an_editor_does(folder / ".env", "hunter2", draft=".env___jb_tmp___")
                subprocess.run(["sed", "-i", "s/2/2!/", folder / ".env"], check=True)
            make(watched, "stop")
            result = list(events)[-1]
        finally:
            is_over.set()
            calls.join()
    (watched / "ordinary").unlink()
    assert result.value == "(['watched/ordinary'], ['.env', 'key', 'token.json'])"


def test_an_env_file_that_code_starts_and_the_user_fills_in_is_hidden(project):
    result = project.bash("cp .env.example app/.env")
    assert "files_not_shared" in codes(result) and not (project.root / "app/.env").exists()
    make(project.root, "app/.env", text="hunter2")
    assert project.bash("cat app/.env").stdout == ""


@pytest.mark.parametrize(
    "attempt",
    [
        "chmod u+w .env; echo x > .env",
        "rm -f .env deploy",
        "touch .ssh/authorized_keys",
        "echo x > .git/hooks/pre-commit",
        "rm -rf .git",
        "mkdir app/.git && echo x > app/.git/config",
        "echo x > app/.envrc",
        "echo x >> raw/a.csv",
        "rm -r raw",
        "mkdir .cellblock; touch .cellblock/a.py",
        "mkfifo fifo",
        "python -m venv --without-pip env; mkdir -p node_modules/a",
    ],
)
def test_what_is_hidden_read_only_or_local_never_reaches_the_host(project, attempt):
    before = snapshot(project.root)
    assert project.bash(attempt).changes == []
    assert snapshot(project.root) == before
    assert project.bash("cat raw/a.csv .env; test -d .git/hooks").stdout == "print(1)\n"


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("app/.vscode/tasks.json", "mkdir app/.vscode; echo x > $P"),
        ("CLAUDE.local.md", "echo x > $P"),
        ("app/agents.MD", "echo x > $P"),
        (".cargo/config.toml", "mkdir .cargo; echo x > $P"),
        ("tools/hooks/pre-commit", "mkdir -p tools/hooks; echo x > $P"),
        (".github/ci.yml", "rm $P"),
        ("app/pyvenv.cfg", "touch $P"),
        ("outside", "ln -s /etc/passwd $P"),
        ("to-secret", "ln -s .env $P"),
    ],
)
def test_what_the_host_would_run_is_held_until_it_is_discarded(project, path, command):
    on_host = snapshot(project.root).get(path)
    result = project.bash(f"P={path}; {command}")
    assert (path, True) in [(change.path, change.held) for change in result.changes]
    assert "files_held" in codes(result) and snapshot(project.root).get(path) == on_host
    assert path in project.files.diff(held=True)
    project.files.discard()
    assert project.run(f"import os; os.path.lexists({path!r})").value == str(bool(on_host))


def test_a_held_change_reaches_the_host_when_the_owner_applies_it(project):
    project.bash("mkdir -p .husky && echo true > .husky/pre-push && chmod +x .husky/pre-push")
    project.files.put("GEMINI.md", "from the owner")
    assert project.bash("cat GEMINI.md").stdout == "from the owner"
    project.files.apply([".husky/pre-push", "GEMINI.md"])
    assert os.access(project.root / ".husky/pre-push", os.X_OK)
    after = project.bash("cat .husky/pre-push GEMINI.md")
    assert (after.stdout, after.notices) == ("true\nfrom the owner", [])
    assert project.files.held().changes == []
    log = map(json.loads, (project.home / "audit.jsonl").read_text().splitlines())
    applied = [entry["paths"] for entry in log if entry["event"] == "apply"]
    assert applied == [[".husky", ".husky/pre-push", "GEMINI.md"]]


def test_no_set_id_bit_reaches_the_host(project):
    assert project.bash("cp /bin/true tool && chmod 6755 tool").ok
    assert stat.S_IMODE((project.root / "tool").stat().st_mode) & 0o7100 == 0o100


def test_many_protected_paths_and_names_that_are_not_utf8_are_no_obstacle(project):
    names = [f"many/{n}/{name}" for n in range(260) for name in (".env", "AGENTS.md")]
    make(project.root, *names, os.fsdecode(b"many/caf\xe9/.env"), text="hunter3")
    assert project.bash("grep -rl hunter3 many | grep -c .").stdout == "260\n"
    assert project.bash("cd many/caf* && touch new").changes[0].path == "many/caf\\xe9/new"
    project.files.undo("many/caf\\xe9")
    assert not (project.root / os.fsdecode(b"many/caf\xe9/new")).exists()


def test_undo_puts_back_a_deleted_source_tree(project):
    src = project.root / "src"
    make(src, "tracked.py", "deep/run.sh", text="print(2)\n")
    git(project.root, "add", "src")
    make(src, "untracked.txt", "deep/.env", text="hunter2" * 2)
    (src / "untracked.txt").write_text("work")
    (src / "large.bin").write_bytes(os.urandom(3 << 20))
    (src / "deep/run.sh").chmod(0o750)
    (src / "empty").mkdir(0o700)
    (src / "link").symlink_to("tracked.py")
    before = snapshot(src)

    result = project.bash("rm -rf src")
    assert "files_changed" in codes(result) and not (src / "untracked.txt").exists()
    assert project.files.history()[0].summary == "rm -rf src"
    assert "-work" in project.files.diff()
    project.files.undo()
    assert snapshot(src) == before
    after = project.bash("cat src/untracked.txt src/link; test -x src/deep/run.sh")
    assert (after.ok, after.stdout, after.changes) == (True, "workprint(2)\n", [])


def test_restore_brings_back_variables_and_files_together(project):
    read = "import os; x, open('state.txt').read(), os.path.exists('extra')"
    with project.session() as session:
        session.run("x = 1; write('state.txt', 'one')")
        session.checkpoint("first")
        session.run("x = 2; write('state.txt', 'two'); write('extra/a', '')")
        session.checkpoint("second")
        session.restore("first", files=True)
        assert (project.root / "state.txt").read_text() == "one"
        assert session.run(read).value == "(1, 'one', False)"
        session.restore("second", files=True)
        assert session.run(read).value == "(2, 'two', True)"

        (project.root / "state.txt").write_text("mine")
        with pytest.raises(Conflict, match=r"state\.txt"):
            session.restore("first", files=True)
        assert session.run(read).value == "(2, 'mine', True)"


def test_code_sees_what_the_editor_and_put_write(project):
    project.notebooks.create("seen.ipynb")
    project.notebooks.edit("seen.ipynb", "insert", content="answer = 42")
    project.files.put("seen.txt", "answer = 43")
    assert project.bash("grep -ho 'answer = ..' seen.*").stdout == "answer = 42\nanswer = 43\n"


def test_with_git_lifted_stash_checkout_and_commit_work(open_box, place):
    root = place["workspace"]
    commit(root, "a.py", ".github/ci.yml")
    git(root, "switch", "-c", "other")
    commit(root, "a.py", ".github/ci.yml", text="other\n")
    git(root, "switch", "main")
    make(root, ".env", text="hunter2")
    box = open_box(read_only=["!.git"], preload=[])
    as_ada = "git -c user.name=Ada -c user.email=ada@example.org"
    steps = [f"echo wip > a.py && {as_ada} stash", "git stash pop", f"{as_ada} commit -am Sandbox"]
    for step in steps:
        result = box.bash(step)
        assert result.ok and codes(result) <= {"files_changed"}, result.text
    assert git(root, "log", "-1", "--format=%s") == "Sandbox\n"
    assert git(root, "status", "--short") == "?? .env\n"

    result = box.bash("git checkout other && git status --short --untracked-files=no")
    assert (result.ok, result.stdout) == (True, "")
    assert [change.path for change in result.changes if change.held] == [".github/ci.yml"]
    box.files.apply()
    assert git(root, "status", "--short", "--branch") == "## other\n?? .env\n"

    obeyed = snapshot(root / ".git/hooks"), (root / ".git/config").read_text()
    result = box.bash("git config core.pager x; touch .git/hooks/post-merge; git init -q lib")
    assert "files_undone" in codes(result) and not (root / "lib/.git").exists()
    assert (snapshot(root / ".git/hooks"), (root / ".git/config").read_text()) == obeyed
    assert box.bash("git gc -q").ok
    git(root, "fsck", "--strict")

    git(root, "add", ".env")
    git(root, "commit", "-m", "Oops")
    assert box.bash("git show HEAD:.env; git cat-file --batch-all-objects --batch").stdout == ""
    [python] = [tool for tool in box.tools.definitions() if tool["name"] == "python"]
    assert "its history holds .env" in python["description"]
    git(root, "fsck", "--strict")


@pytest.mark.slow
def test_a_secret_is_hidden_from_both_controllers_that_raced_to_start(open_box, place):
    boxes = [open_box(preload=[]) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda box: box.run("1").ok, boxes))
    make(place["workspace"], ".env", "api/.env", text="hunter2")
    assert [box.bash("cat .env api/.env").text.strip() for box in boxes] == ["", ""]


def test_a_direct_folder_is_live_and_refused_while_it_holds_a_secret(open_box, place):
    data = place["workspace"] / "data"
    make(data, "a.csv")
    data.chmod(0o777)
    box = open_box(direct=["data"], preload=[])
    assert box.run("x = 1; open('data/b.csv', 'w').close()").changes == []
    assert (data / "b.csv").exists() and box.files.history() == []
    make(data, "keys/.env", text="hunter2")
    with pytest.raises(Refused, match=r"direct covers data/keys/\.env"):
        box.bash("cat data/keys/.env")
    (data / "keys/.env").unlink()
    assert box.run("x").value == "1"
