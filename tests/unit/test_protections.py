import os
import random
from pathlib import Path

import pytest

from cellblock.errors import InvalidSetting, TooLarge
from cellblock.workspace import Protected, Protections, pinned_folders
from cellblock.workspace.opener import locate
from cellblock.workspace.protections import MAX_PROTECTED, Level


def make(root, *names, text=""):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def scan(root, **settings):
    found = Protections(root, **settings).scan()
    return {entry.path: "hidden" if entry.hidden else "read-only" for entry in found}


def test_the_defaults_cover_what_the_host_runs_and_its_secrets(tmp_path):
    make(
        tmp_path, ".git/hooks/pre-commit", ".git/config", ".vscode/tasks.json", "a/.cellblock/m.py"
    )
    make(tmp_path, ".env", "a/.env.local", "a/b/id_ed25519", "tools/pyvenv.cfg", "tools/bin/python")
    make(tmp_path, ".env.example", ".env.local.sample", "a/b/id_ed25519.pub", "main.py", "config")
    assert Protections(tmp_path).scan() == [
        Protected(".env", hidden=True, is_dir=False),
        Protected(".git", hidden=False, is_dir=True),
        Protected(".vscode", hidden=False, is_dir=True),
        Protected("a/.cellblock", hidden=False, is_dir=True),
        Protected("a/.env.local", hidden=True, is_dir=False),
        Protected("a/b/id_ed25519", hidden=True, is_dir=False),
        Protected("tools", hidden=False, is_dir=True),
    ]


def test_a_pem_file_is_hidden_only_if_it_holds_a_private_key(tmp_path):
    make(tmp_path, "cacert.pem", text="-----BEGIN CERTIFICATE-----\n")
    make(tmp_path, "server.pem", text="-----BEGIN CERTIFICATE-----\n-----BEGIN EC PRIVATE KEY-----")
    assert scan(tmp_path) == {"server.pem": "hidden"}


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        ("url = https://me:pw@example.org/a.git", True),
        ("url = https://t0ken@example.org/a.git", True),
        ("extraheader = AUTHORIZATION: basic abc", True),
        ("url = https://example.org/a.git", False),
        ("url = ssh://git@example.org:22/a.git", False),
        ("url = git@example.org:a.git\nemail = me@example.org", False),
    ],
)
def test_git_config_is_hidden_when_it_holds_a_credential(tmp_path, line, hidden):
    make(tmp_path, ".git/config", text=f"[remote]\n\t{line}\n")
    expected = [Protected(".git", False, True)] + hidden * [Protected(".git/config", True, False)]
    assert Protections(tmp_path).scan() == Protections(tmp_path).scan_top() == expected


def test_a_virtualenv_named_env_stays_usable(tmp_path):
    make(tmp_path, ".env/pyvenv.cfg", ".env/lib/site-packages/a/test.key")
    assert scan(tmp_path) == {".env": "read-only"}


def test_a_planted_pyvenv_cfg_exposes_no_secret(tmp_path):
    make(tmp_path, "app/pyvenv.cfg", "app/lib/.env")
    assert scan(tmp_path) == {"app": "read-only", "app/lib/.env": "hidden"}


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.csv", ["a.csv", "raw/b.csv", "sub/raw/C.CSV"]),
        ("./*.csv", ["a.csv"]),
        ("/a.csv", ["a.csv"]),
        ("raw/", ["raw", "sub/raw"]),
        ("raw/*", ["raw/b.csv"]),
        ("raw/**", ["raw"]),
        ("sub/**/*.csv", ["sub/raw/C.CSV"]),
        ("/workspace/raw", ["raw"]),
        ("node_modules/m/d.csv", ["node_modules/m/d.csv"]),
        ("take [1]", ["take [1]"]),
    ],
)
def test_a_glob_with_a_slash_is_relative_to_the_root(tmp_path, glob, expected):
    make(tmp_path, "a.csv", "raw/b.csv", "sub/raw/C.CSV", "node_modules/m/d.csv", "take [1]")
    assert list(scan(tmp_path, hide=[glob])) == expected


def test_settings_add_to_the_defaults_and_lift_them(tmp_path):
    make(tmp_path, ".env", "a/.env", ".git/HEAD", ".venv/pyvenv.cfg", ".idea/a", "data/a")
    found = scan(tmp_path, read_only=["data", "!.git", "!.venv"], hide=["!a/.env"])
    assert found == {".env": "hidden", ".idea": "read-only", "data": "read-only"}


def test_a_read_only_workspace_still_hides_its_secrets(tmp_path):
    make(tmp_path, ".git/HEAD", "a/.env")
    assert scan(tmp_path, read_only=["."]) == {".": "read-only", "a/.env": "hidden"}


@pytest.mark.parametrize("glob", ["../a", "~/.ssh", "!", "."])
def test_a_glob_that_can_hide_nothing_sensible_is_refused(tmp_path, glob):
    with pytest.raises(InvalidSetting):
        Protections(tmp_path, hide=[glob])


def test_a_symlink_protects_its_target_and_is_never_a_mount(tmp_path):
    make(tmp_path, "conf/values", "scripts/check", ".git/hooks/a")
    (tmp_path / ".env").symlink_to("conf/values")
    (tmp_path / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    for name, target in {".netrc": "../elsewhere", ".npmrc": "none", ".envrc": "."}.items():
        (tmp_path / name).symlink_to(target)
    expected = {".git": "read-only", "conf/values": "hidden", "scripts/check": "read-only"}
    assert scan(tmp_path) == expected


def test_scan_top_stays_at_the_top(tmp_path):
    make(tmp_path, ".envrc", "a/.env", "env/pyvenv.cfg")
    assert [entry.path for entry in Protections(tmp_path).scan_top()] == [".envrc", "env"]


def test_too_many_mounts_are_refused_with_the_cure(tmp_path):
    make(tmp_path, *(f"keys/{number}.key" for number in range(MAX_PROTECTED + 1)))
    with pytest.raises(TooLarge, match="name a whole folder"):
        scan(tmp_path)
    assert scan(tmp_path, hide=["keys"]) == {"keys": "hidden"}


def test_only_writable_folders_above_a_protected_path_are_pinned(tmp_path):
    make(tmp_path, "a/b/.env", "a/.git/HEAD", ".github/x/.env", "c/main.py")
    assert pinned_folders(Protections(tmp_path).scan()) == ["a", "a/b"]


@pytest.mark.parametrize("seed", range(10))
def test_the_host_and_the_mounts_agree_on_every_path(tmp_path, seed):
    pick = random.Random(seed)
    folders, files = ["a", "b", ".git", ".ssh"], [".env", "x.csv", "pyvenv.cfg", "y", "AGENTS.md"]
    for _ in range(25):
        make(tmp_path, "/".join([*pick.choices(folders, k=pick.randrange(4)), pick.choice(files)]))
    globs = ["b", "a/b", "*.csv", "!.git", "!a/.env", "a/**/y", "!.ssh"]
    protections = Protections(tmp_path, pick.sample(globs, 2), pick.sample(globs, 2))
    mounts = {tmp_path / entry.path: Level(1 + entry.hidden) for entry in protections.scan()}
    for path in tmp_path.rglob("*"):
        with locate(tmp_path, str(path)) as place:
            mounted = max(mounts.get(above, Level.OPEN) for above in (path, *path.parents))
            assert protections.level(place) == mounted, path


def test_what_cannot_be_inspected_is_hidden(tmp_path, monkeypatch):
    make(tmp_path, "locked/.env", "server.pem")
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    protections, user = Protections(Path()), os.geteuid()
    for name in ("locked", "server.pem"):
        os.chmod(name, 0)
    try:
        os.seteuid(user or 65534)  # Root may read anything.
        found = protections.scan()
    finally:
        os.seteuid(user)
        os.chmod("locked", 0o700)
    assert found == [Protected("locked", True, True), Protected("server.pem", True, False)]
