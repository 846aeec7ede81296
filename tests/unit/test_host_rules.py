"""What a look at the host adds to the rules: symlinks, virtualenvs, git and `direct`."""

import shutil
from pathlib import Path

import pytest

import cellblock
from cellblock.errors import InvalidSetting, Refused
from cellblock.workspace.host_rules import HostRules
from cellblock.workspace.rules import Rule
from projects import PRIVATE_KEY, commit, git, make


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def surveyed(root, **lists):
    rules = HostRules(root, root.parent / "memos", **lists)
    rules.learn(None)
    return rules


def of(rules, path):
    return rules.of(tuple(path.split("/")))


def test_a_virtualenv_of_any_name_stays_on_its_side_and_exposes_no_secret(root):
    make(root, "tools/pyvenv.cfg", ".env/pyvenv.cfg", "target/CACHEDIR.TAG", "pyvenv.cfg")
    rules = surveyed(root)
    assert {of(rules, f"{name}/bin/a") for name in ("tools", ".env", "target")} == {Rule.LOCAL}
    assert (of(rules, "tools/.env"), of(rules, "a.py")) == (Rule.HIDDEN, Rule.ORDINARY)
    make(root, "later/pyvenv.cfg")
    assert rules.learn([("later", "pyvenv.cfg")])
    assert of(rules, "later/bin/python") is Rule.LOCAL
    assert not rules.learn([("a.py",)])


def test_a_protected_symlink_protects_its_target(root):
    make(root, "conf/values", "scripts/check", ".git/hooks/a", "notes.md")
    (root / ".env").symlink_to("conf/values")
    (root / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    for name, target in {".netrc": "../elsewhere", ".pypirc": "none", ".envrc": "."}.items():
        (root / name).symlink_to(target)
    rules = surveyed(root)
    assert (of(rules, "conf/values"), of(rules, "scripts/check")) == (Rule.HIDDEN, Rule.READ_ONLY)
    assert of(rules, "notes.md") is Rule.ORDINARY
    (root / "AGENTS.md").symlink_to("notes.md")
    assert rules.learn([("AGENTS.md",)])
    assert of(rules, "notes.md") is Rule.REVIEW


def test_a_symlink_from_code_is_safe_only_if_it_stays_inside_and_unprotected(root):
    make(root, "src/a.py")
    (root / "out").symlink_to("/etc")
    rules = surveyed(root)
    safe = ["a.py", "../README.md", "..", "missing/b"]
    unsafe = ["/etc", "/workspace/src/a.py", "../../x", "../.env", "../.git/hooks", "../out/x"]
    unsafe += ["later/../../x", "../.venv/.env"]
    assert [to for to in safe + unsafe if rules.link_is_safe(("src", "link"), to)] == safe


def test_a_symlink_cannot_stand_in_for_a_folder_above_a_protected_path(root):
    commit(root, "a.py")
    git(root, "config", "core.hooksPath", "tools/hooks")
    rules = surveyed(root, review=["deploy/run.sh"])
    assert [name for name in ("tools", "deploy", "b") if rules.link_is_safe((name,), "x")] == ["b"]


def test_cellblocks_own_code_is_read_only(tmp_path):
    package = Path(cellblock.__file__).resolve().parent
    assert HostRules(package.parent, tmp_path).of(("cellblock", "a.py")) is Rule.READ_ONLY
    assert HostRules(package / "models", tmp_path).of(("a.py",)) is Rule.READ_ONLY


def test_the_hooks_and_includes_that_git_is_configured_with_need_review(root):
    commit(root, "a.py")
    rules = surveyed(root)
    assert of(rules, "tools/my hooks/pre-commit") is Rule.ORDINARY
    git(root, "config", "core.hooksPath", "tools/my hooks")
    git(root, "config", "include.path", "../shared.conf")
    assert rules.learn([(".git", "config")])
    assert of(rules, "tools/my hooks/pre-commit") is of(rules, "shared.conf") is Rule.REVIEW


@pytest.mark.parametrize("how", ["tracked", "deleted", "packed", "reset", "key", "shallow"])
def test_git_is_hidden_when_its_history_would_give_back_a_secret(root, how):
    commit(root, "a.py")
    rules = surveyed(root)
    assert of(rules, ".git/HEAD") is Rule.READ_ONLY
    name, text = ("api/deploy", PRIVATE_KEY) if how == "key" else ("api/.env", "KEY=1")
    make(root, name, text=text)
    git(root, "add", "-A")
    if how == "reset":
        git(root, "reset")
    else:
        commit(root)
    if how in ("deleted", "packed", "key"):
        git(root, "rm", name)
        commit(root)
    if how == "packed":
        git(root, "gc")
    if how == "shallow":
        git(root.parent, "clone", "--depth=1", root.as_uri(), "clone")
        shutil.rmtree(root / ".git")
        (root.parent / "clone/.git").rename(root / ".git")
        (root / ".git/index").unlink()
    assert rules.learn([("api",), (".git", "objects", "ab")])
    for each in (rules, surveyed(root)):
        assert of(each, ".git/objects/ab/cd") is Rule.HIDDEN
        assert name in dict(each.hidden())[(".git",)]
    assert of(surveyed(root, hide=["!.git"]), ".git/HEAD") is Rule.READ_ONLY


def test_git_is_shown_when_no_secret_is_in_it_or_once_it_is_purged(root):
    commit(root, ".env.example", text="KEY=")
    commit(root, ".gitignore", text=".env")
    make(root, ".env", text="KEY=")
    rules = surveyed(root)
    assert of(rules, ".git/HEAD") is Rule.READ_ONLY
    commit(root, "token.json", text="t")
    assert rules.learn([(".git", "index")]) and of(rules, ".git/HEAD") is Rule.HIDDEN
    git(root, "reset", "--hard", "HEAD~")
    git(root, "reflog", "expire", "--expire=now", "--all")
    git(root, "gc", "--prune=now")
    assert rules.learn(None) and of(rules, ".git/HEAD") is Rule.READ_ONLY


def test_git_is_checked_again_when_a_symlink_makes_a_secret_of_a_tracked_file(root):
    commit(root, "conf/values", text="KEY=1")
    rules = surveyed(root)
    (root / ".env").symlink_to("conf/values")
    assert rules.learn([(".env",)])
    assert of(rules, ".git/HEAD") is of(surveyed(root), ".git/HEAD") is Rule.HIDDEN


def test_a_key_after_a_bundle_of_certificates_is_found(root):
    make(root, "all.pem", text="-----BEGIN CERTIFICATE-----\n" * 10_000 + PRIVATE_KEY)
    assert ("all.pem",) in dict(surveyed(root).hidden())


def test_a_nested_repository_is_checked_too_and_its_configuration_is_never_run(root):
    commit(root / "lib", "prod.env", text="KEY=1")
    for setting in ("core.fsmonitor", "core.pager", "core.alternateRefsCommand"):
        git(root / "lib", "config", setting, f"touch {root}/ran #")
    assert of(surveyed(root), "lib/.git/HEAD") is Rule.HIDDEN
    assert not (root / "ran").exists()


def test_without_git_a_repository_cannot_be_checked_and_is_hidden(root, monkeypatch):
    commit(root, "a.py")
    monkeypatch.setenv("PATH", str(root))
    assert "git is not installed" in dict(surveyed(root).hidden())[(".git",)]


def test_any_number_of_protected_paths_is_listed_with_its_reason(root):
    make(root, *(f"p{number}/{name}" for number in range(260) for name in (".env", "AGENTS.md")))
    make(root, "deploy", text=PRIVATE_KEY)
    hidden = dict(surveyed(root).hidden())
    assert len(hidden) == 261
    assert (hidden["p7", ".env"], hidden["deploy",]) == ("its name", "it holds a key or a password")


def test_direct_is_refused_while_it_covers_a_protected_path(root):
    make(root, "data/a.csv", "data/__pycache__/a.pyc", ".env")
    rules = surveyed(root, direct=["data/"])
    rules.check_direct()
    assert (rules.direct, of(rules, "data/a.csv")) == ([("data",)], Rule.DIRECT)
    for name, text in {"data/x/.env": "", "data/a.pem": PRIVATE_KEY, "data/AGENTS.md": ""}.items():
        make(root, name, text=text)
        rules.learn([tuple(name.split("/"))])
        with pytest.raises(Refused, match=f"direct covers {name}.*!{name}"):
            rules.check_direct()
        (root / name).unlink()
        rules.learn([tuple(name.split("/"))])
        rules.check_direct()


def test_the_cure_that_direct_names_for_a_git_project_works(root):
    commit(root, "a.py")
    make(root, ".venv/pyvenv.cfg")
    with pytest.raises(Refused, match=r"read_only: !.git/\*\*; review: !.venv"):
        surveyed(root, direct=["."]).check_direct()
    with pytest.raises(Refused, match=r"!.git/\*\*"):
        surveyed(root, direct=["."], read_only=["!.git"], review=["!.venv"]).check_direct()
    surveyed(root, direct=["."], read_only=["!.git/**"], review=["!.venv"]).check_direct()


@pytest.mark.parametrize("name", ["missing", "a.py", "*.csv", "..", "out"])
def test_direct_takes_only_folders_inside_the_workspace(root, name):
    make(root, "a.py")
    (root / "out").symlink_to(root.parent)
    with pytest.raises(InvalidSetting, match="direct"):
        surveyed(root, direct=[name])
