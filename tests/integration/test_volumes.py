"""What the container mounts: its volumes, `direct` folders and data folders."""

import os
import subprocess

import pytest

from appliance import OWNER, hand_over
from cellblock import CellblockError, Sandbox
from cellblock.backends.docker import volumes
from cellblock.backends.docker.engine import engine
from cellblock.backends.docker.volumes import UNUSED_SECONDS


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def kinds_of_volume(place):
    with engine() as api:
        found = api.volumes(filters={"label": f"cellblock.workspace={place['workspace']}"})
    return sorted(volume["Labels"]["cellblock.volume"] for volume in found["Volumes"] or ())


def test_code_is_a_fixed_user_in_a_volume_that_has_two_names(box, shared):
    seen = box.bash("id -u; stat -c %u /workspace; test /workspace -ef /mnt/data && echo same")
    assert seen.stdout == "1000\n1000\nsame\n"
    assert str(shared["workspace"]) not in box.bash("cat /proc/self/mountinfo").stdout


def test_a_direct_folder_is_the_hosts_own_and_a_data_folder_is_read_only(open_box, place, tmp_path):
    fill(tmp_path, {"workspace/live/db/a": "1", "sets/big.csv": "a,b"})
    hand_over(place["workspace"])
    box = open_box(preload=[], direct=["live/db"], mounts=[f"{tmp_path}/sets:/data/in"])
    seen = box.bash("stat -c %i live/db/a; id -u; cp /data/in/big.csv live/db; touch live/beside")
    assert seen.stdout == f"{(place['workspace'] / 'live/db/a').stat().st_ino}\n{OWNER}\n"
    assert (place["workspace"] / "live/db/big.csv").read_text() == "a,b"
    assert (place["workspace"] / "live/beside").exists()
    assert "Read-only" in box.bash("touch /data/in/x").text


def test_a_link_in_the_way_of_a_direct_folder_stops_one_start_and_is_removed(open_box, place):
    fill(place["workspace"], {"live/db/a": "1"})
    box = open_box(preload=[], direct=["live/db"])
    user = box.session("keeps-the-volume").bash("id -u").stdout.strip()
    box.close()
    with engine() as api:
        [found] = api.containers(filters={"label": f"cellblock.workspace={place['workspace']}"})
        # The keeper would move the folder back, if code did not stop it first.
        swap = "kill -STOP -1; cd /workspace && mv live moved && ln -s moved live"
        subprocess.run(["docker", "exec", "-u", user, found["Id"], "sh", "-c", swap], check=True)
        api.remove_container(found["Id"], force=True, v=True)
    box = open_box(preload=[], direct=["live/db"])
    with pytest.raises(CellblockError, match=r"(?s)ended as it started.*live was a link"):
        box.warm_up()
    assert box.bash("cat live/db/a").stdout == "1"


def test_direct_dot_is_the_literal_mount_and_makes_no_copy(open_box, place):
    (place["workspace"] / "a").touch()
    box = open_box(preload=[], direct=["."])
    assert box.bash("stat -c %i a").stdout == f"{(place['workspace'] / 'a').stat().st_ino}\n"
    assert kinds_of_volume(place) == ["jobs", "packages"]


def test_what_was_written_between_calls_crosses_before_the_gateway_stops(open_box, place):
    box = open_box(preload=[])
    wait = "until [ -e /tmp/go ]; do sleep 0.01; done; echo late > late"
    box.run(f"import subprocess; child = subprocess.Popen({wait!r}, shell=True)")
    with engine() as api:
        [found] = api.containers(filters={"label": f"cellblock.workspace={place['workspace']}"})
    release = "touch /tmp/go; until [ -s /workspace/late ]; do sleep 0.01; done"
    subprocess.run(["docker", "exec", "-u", "1000", found["Id"], "sh", "-c", release], check=True)
    open_box(preload=[]).stop_gateway()
    assert (place["workspace"] / "late").read_text() == "late\n"


def test_volumes_outlast_the_gateway_until_they_are_unused_and_have_nothing_to_lose(
    open_box, place
):
    with open_box(preload=[]) as box:
        box.bash("touch /packages/kept").raise_for_status()
        box.stop_gateway()
        assert box.bash("ls /packages/kept").ok
        box.stop_gateway()
    [copy], [gateway] = (list((place["home"] / name).iterdir()) for name in ("volumes", "gateways"))

    def left_after(seconds):
        for records in (copy, gateway):
            then = records.stat().st_mtime - seconds
            os.utime(records, (then, then))
        with engine() as api:
            volumes.remove_unused(api, place["home"], wanted=())
        return kinds_of_volume(place)

    assert left_after(60) == ["jobs", "packages", "workspace"]
    assert not (copy / "uncrossed").exists()
    (copy / "uncrossed").touch()  # As a controller that was killed in mid-call leaves it.
    assert left_after(UNUSED_SECONDS + 1) == ["workspace"]
    (copy / "uncrossed").unlink()
    assert left_after(UNUSED_SECONDS + 1) == [] and not copy.exists()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("{0}/absent", "not a folder"),
        ("{0}/data:/usr/lib", "under /data or /mnt"),
        ("{0}/data:/data/../etc", "under /data or /mnt"),
        ("{0}", "would expose"),
        ("{0}/home/artifacts", "CELLBLOCK_HOME"),
        ("{0}/workspace/inner", "in the workspace"),
        ("{0}/data:/data/a,{0}/home/..//data:/data/a", "two folders at /data/a"),
    ],
)
def test_an_unsafe_mount_is_refused(place, tmp_path, entry, reason):
    fill(tmp_path, {"data/a": "", "workspace/inner/a": "", "home/artifacts/a": ""})
    with (
        Sandbox(**place, mounts=entry.format(tmp_path)) as box,
        pytest.raises(CellblockError, match=reason),
    ):
        box.run("1")
