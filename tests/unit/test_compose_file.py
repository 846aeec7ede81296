"""compose.yaml, and what scripts/up has checked and added to it."""

import io
import json
import sys
from pathlib import Path

import pytest
import yaml

from cellblock.backends import compose, spec
from cellblock.errors import InvalidRequest
from cellblock.frontends.appliance import additions
from examples import DOCS


def test_the_committed_file_is_the_rendered_one():
    committed = yaml.safe_load((DOCS.parent / "compose.yaml").read_text())
    assert committed == compose.document(), "Run scripts/write-compose"


@pytest.fixture
def added(tmp_path, monkeypatch, capsys):
    """Plays the script's part, for a user whose home is `me` and whose project is `me/project`."""
    for folder in ("me/project/data", "me/sets", "me/checkout/images"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "me/alias").symlink_to("project")
    (tmp_path / "me/project/out").symlink_to("../sets")

    def added(workspace="~/project", **settings):
        variables = {f"CELLBLOCK_{name.upper()}": value for name, value in settings.items()}
        host = {"HOST_WORKSPACE": workspace, "HOST_HOME": str(tmp_path / "me")}
        elsewhere = {"HOME": "/nonexistent", "HOST_CELLBLOCK_HOME": ""}
        for name, value in (variables | host | elsewhere).items():
            monkeypatch.setenv(name, value)
        folders = [str(tmp_path / "me/checkout")] * 2
        additions.print_host_paths(*folders)
        paths = capsys.readouterr().out.splitlines()
        answers = "".join(f"{path}\n{spec.real_folder(Path(path)) or ''}\n" for path in paths)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(answers.encode())))
        additions.print_additions(*folders)
        return json.loads(capsys.readouterr().out)["services"]["gateway"]

    return added


def test_folders_are_mounted_from_their_real_paths(added, tmp_path):
    gateway = added("../alias", direct="data/", mounts="~/sets", pids="100")
    binds = {m["target"]: (m["source"], m["read_only"]) for m in gateway["volumes"] if "bind" in m}
    data = (str(tmp_path / "me/project/data"), False)
    sets = (str(tmp_path / "me/sets"), True)
    assert binds == {"/workspace/data": data, "/mnt/data/data": data, "/data/sets": sets}
    assert gateway["pids_limit"] == 100


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"workspace": "/"}, "whole file system"),
        ({"workspace": "~"}, "your home folder"),
        ({"workspace": "~/none"}, "not a folder"),
        ({"workspace": "images"}, "part of cellblock itself"),
        ({"direct": "out"}, "no folder in"),
        ({"direct": "none"}, "no folder in"),
        ({"mounts": "~"}, "would expose"),
        ({"mounts": "~/alias/out"}, "in the workspace"),
        ({"mounts": "../none"}, "not a folder"),
        ({"memory": "lots"}, "memory"),
    ],
)
def test_what_the_docker_backend_would_refuse_is_refused(added, settings, words):
    with pytest.raises(InvalidRequest, match=words):
        added(**settings)
