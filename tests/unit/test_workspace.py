import os
import resource
import signal
import stat
import threading
from contextlib import suppress

import pytest

from cellblock.errors import (
    InvalidRequest,
    InvalidSetting,
    NotFound,
    Refused,
    StorageError,
    TooLarge,
)
from cellblock.models.files import MAX_FILE_BYTES, MAX_LISTED, FileRef
from cellblock.settings import Settings
from cellblock.workspace import Workspace, regular_files


@pytest.fixture
def root(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a.txt").write_text("outside")
    (tmp_path / "work/data").mkdir(parents=True)
    (tmp_path / "work/data/a.txt").write_text("inside")
    return (tmp_path / "work").resolve()


@pytest.fixture
def workspace(root):
    before = len(os.listdir("/dev/fd"))
    workspace = Workspace(Settings(workspace=root, home=root.parent / "home"))
    yield workspace
    workspace.close()
    assert len(os.listdir("/dev/fd")) <= before


def get(workspace, path, cwd=None):
    with workspace.open(FileRef(path=path, cwd=cwd)) as file:
        return file.read()


def put(workspace, path, data=b"new"):
    with workspace.writing(FileRef(path=path)) as file:
        file.write(data)


def test_a_workspace_must_be_a_folder(root):
    with pytest.raises(InvalidSetting, match="does not exist"):
        Workspace(Settings(workspace=root / "none"))
    with pytest.raises(InvalidSetting, match="is not a folder"):
        Workspace(Settings(workspace=root / "data/a.txt"))


@pytest.mark.parametrize(
    ("folder", "user_home", "own_home", "cause"),
    [
        ("/", "../outside", "../home", "whole file system"),
        (".", ".", "../home", "home folder"),
        (".", "data", "../home", "home folder"),
        (".", "../outside", "not/made/yet", "holds cellblock's"),
        ("data", "../outside", ".", "among cellblock's"),
    ],
)
def test_too_wide_a_workspace_is_refused(root, monkeypatch, folder, user_home, own_home, cause):
    monkeypatch.setenv("HOME", str(root / user_home))
    with pytest.raises(Refused, match=cause):
        Workspace(Settings(workspace=root / folder, home=root / own_home))


def test_every_spelling_of_a_cwd_gives_the_same_folder(workspace, root):
    (root / "link").symlink_to("/workspace/data")
    (root.parent / "alias").symlink_to(root)
    spellings = ["data", "./data/", "data/../data", "link", "/workspace/data", f"{root}/data"]
    assert {workspace.folder(cwd) for cwd in [*spellings, f"{root.parent}/alias/data"]} == {"data"}
    assert {workspace.folder(cwd) for cwd in (None, ".", "/workspace", "data/..")} == {"."}


@pytest.mark.parametrize(
    ("cwd", "cause"),
    [("none", "does not exist"), ("data/a.txt", "not a folder"), ("..", "outside the workspace")],
)
def test_a_bad_cwd_is_named(workspace, cwd, cause):
    with pytest.raises(InvalidRequest, match=cause):
        workspace.folder(cwd)


def test_symlinks_that_stay_inside_are_followed_and_kept(workspace, root):
    (root / "near").symlink_to("data/../data/a.txt")
    (root / "data/far").symlink_to("/workspace/near")
    assert get(workspace, "far", cwd="data") == b"inside"
    put(workspace, "data/far")
    assert (root / "data/a.txt").read_text() == "new"
    assert (root / "near").is_symlink()


@pytest.mark.parametrize("use", [get, put])
@pytest.mark.parametrize(
    "path", ["../outside/a.txt", "up/a.txt", "far", "/workspace/../outside/a.txt", "/workspaces/a"]
)
def test_no_path_leaves_the_workspace(workspace, root, use, path):
    (root / "up").symlink_to("../outside")
    (root / "far").symlink_to(root.parent / "outside/a.txt")
    with pytest.raises(Refused, match="outside the workspace"):
        use(workspace, path)
    assert (root.parent / "outside/a.txt").read_text() == "outside"


@pytest.mark.parametrize("use", [get, put])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("fifo", "not a regular file"),
        ("data", "is a folder"),
        (".", "is a folder"),
        ("loop", "loop of symlinks"),
        ("fifo/a", "where a folder is needed"),
        ("none/../a", "No such file"),
        ("a/" * 100 + "a", "64 folders deep"),
        ("a" * 300, "too long"),
    ],
)
def test_what_is_no_regular_file_is_refused_at_once(workspace, root, use, path, cause):
    os.mkfifo(root / "fifo")
    (root / "loop").symlink_to("loop")
    with pytest.raises(InvalidRequest, match=cause):
        use(workspace, path)


def test_a_folder_swapped_for_a_symlink_never_leads_outside(workspace, root):
    (root / "link").symlink_to("../outside")
    done = threading.Event()

    def swap():
        while not done.is_set():
            for name in ("data", "link"):
                (root / name).rename(root / "moving")
                (root / "moving").rename(root / name)

    seen, swapper = [], threading.Thread(target=swap)
    swapper.start()
    try:
        while len(seen) < 200:
            with suppress(InvalidRequest):
                seen.append(get(workspace, "moving/a.txt"))
    finally:
        done.set()
        swapper.join()
    assert set(seen) == {b"inside"}


def test_a_swap_between_the_check_and_the_open_is_refused(workspace, root):
    with workspace.locate(FileRef(path="data/a.txt")) as place:
        (root / "data/a.txt").unlink()
        (root / "data/a.txt").symlink_to(root.parent / "outside/a.txt")
        with pytest.raises(OSError, match="symbolic links"):
            place.open()


def test_hidden_files_read_as_empty_by_any_name(workspace, root):
    (root / ".env").write_text("KEY=1")
    (root / "plain").symlink_to(".env")
    (root / "data/.envrc").symlink_to("../values")
    (root / "values").write_text("KEY=2")
    assert {get(workspace, path) for path in (".env", "plain", "values", "data/.envrc")} == {b""}
    (root / "data/.envrc").unlink()
    assert get(workspace, "values") == b""


def test_a_hidden_folder_looks_empty(workspace, root):
    (root / ".ssh").mkdir()
    (root / ".ssh/config").write_text("Host a")
    assert workspace.list(FileRef(path=".ssh")).files == []
    with pytest.raises(NotFound):
        get(workspace, ".ssh/config")


@pytest.mark.parametrize(
    "path", [".env", "data/.env", ".git/hooks/pre-commit", ".GIT/config", "hooks/a", "env/bin/a"]
)
def test_protected_paths_refuse_writes_whether_or_not_they_exist(workspace, root, path):
    (root / "hooks").symlink_to(".git/hooks")
    (root / "env").mkdir()
    (root / "env/pyvenv.cfg").touch()
    before = sorted(root.rglob("*"))
    with pytest.raises(Refused, match=r"lift the protection|in a virtualenv"):
        put(workspace, path)
    assert sorted(root.rglob("*")) == before


def test_a_write_makes_folders_and_keeps_the_mode(workspace, root):
    put(workspace, "a/b/c.sh")
    (root / "a/b/c.sh").chmod(0o750)
    put(workspace, "a/b/c.sh", b"again")
    assert (root / "a/b/c.sh").read_text() == "again"
    assert stat.S_IMODE((root / "a/b/c.sh").stat().st_mode) == 0o750


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_keeps_a_files_owner_and_gives_new_ones_to_the_workspaces(workspace, root):
    os.chown(root, 1234, 1235)
    os.chown(root / "data/a.txt", 77, 78)
    put(workspace, "new/b.txt")
    put(workspace, "data/a.txt")
    found = [(root / name).stat() for name in ("new", "new/b.txt", "data/a.txt")]
    assert [(s.st_uid, s.st_gid) for s in found] == [(1234, 1235), (1234, 1235), (77, 78)]


def test_an_upload_that_breaks_off_leaves_the_old_file_and_no_draft(workspace, root):
    with pytest.raises(ConnectionError), workspace.writing(FileRef(path="data/a.txt")) as file:
        file.write(b"half")
        raise ConnectionError
    assert {path.name: path.read_text() for path in (root / "data").iterdir()} == {
        "a.txt": "inside"
    }


@pytest.mark.parametrize("size", [2000, 200_000])
def test_a_disk_that_takes_no_more_is_a_storage_error(workspace, root, size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(StorageError, match=r"data/a\.txt"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            put(workspace, "data/a.txt", b"x" * size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_text() for path in (root / "data").iterdir()} == {
        "a.txt": "inside"
    }


def test_a_file_past_the_limit_is_refused(workspace, root, monkeypatch):
    with pytest.raises(TooLarge, match="1024 MiB"):
        workspace.writing(FileRef(path="big"), size=MAX_FILE_BYTES + 1).__enter__()
    monkeypatch.setattr("cellblock.workspace.workspace.MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(TooLarge, match="1 MiB"):
        put(workspace, "big", bytes((1 << 20) + 1))
    assert os.listdir(root) == ["data"]


def test_a_listing_says_what_each_entry_is(workspace, root):
    (root / ".env").write_text("KEY=1")
    (root / ".git").mkdir()
    (root / "b.txt").write_text("four")
    (root / "link").symlink_to("../outside")
    files = workspace.list(FileRef(path=".")).files
    assert [(f.path, f.kind, f.size, f.read_only, f.hidden) for f in files] == [
        (".env", "file", 0, True, True),
        (".git", "folder", 0, True, False),
        ("b.txt", "file", 4, False, False),
        ("data", "folder", 0, False, False),
        ("link", "symlink", 0, False, False),
    ]
    assert workspace.info(FileRef(path="../b.txt", cwd="data")) == files[2]


def test_a_listing_is_bounded(workspace, root):
    for number in range(MAX_LISTED):
        (root / f"data/{number}").touch()
    listing = workspace.list(FileRef(path="data"))
    assert (len(listing.files), listing.total) == (MAX_LISTED, MAX_LISTED + 1)


def test_regular_files_follows_no_symlink_and_closes_each_file(workspace, root):
    (root / "data/deep").mkdir()
    (root / "data/deep/b.txt").write_text("deep")
    (root / "data/file-link").symlink_to("a.txt")
    (root / "data/folder-link").symlink_to("deep")
    os.mkfifo(root / "data/fifo")
    found = [(name, file.read(), file) for name, file in regular_files(root, "data")]
    assert [entry[:2] for entry in found] == [("a.txt", b"inside"), ("deep/b.txt", b"deep")]
    assert all(file.closed for *_, file in found)
    for folder in ("none", "data/folder-link", "data/fifo", "../outside"):
        assert list(regular_files(root, folder)) == []
