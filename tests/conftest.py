import fcntl
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from cellblock import CellblockError, Sandbox
from cellblock.backends.docker.engine import engine
from cellblock.backends.docker.image import ensure_image
from cellblock.settings import Settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("CELLBLOCK_", "PI_"))]:
    if name not in ("CELLBLOCK_TEST_DATA", "CELLBLOCK_BASE_IMAGE"):
        del os.environ[name]


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def test_data():
    """The folder with `data/penguins.csv`, `notebooks/nbformat` and `notebooks/nbclient`."""
    if not (folder := os.environ.get("CELLBLOCK_TEST_DATA")):
        pytest.skip("CELLBLOCK_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """The gateway's image. Whatever needs Docker depends on this."""
    try:
        with engine():
            pass
    except CellblockError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Docker: {error}")
    with open(tmp_path_factory.getbasetemp().parent / "image.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Only one of xdist's workers builds it.
        tag = ensure_image(Settings.load())
    yield tag
    remove_volumes(tmp_path_factory.getbasetemp())


def remove_volumes(folder):
    """Those of the workspaces and homes in `folder`, which would outlast their gateways."""
    with engine() as api:
        found = api.volumes(filters={"label": "cellblock.home", "dangling": True})
        for volume in found["Volumes"] or ():
            places = (volume["Labels"][f"cellblock.{name}"] for name in ("home", "workspace"))
            if any(Path(place).is_relative_to(folder) for place in places):
                api.remove_volume(volume["Name"])


@pytest.fixture(scope="session")
def shared(image, tmp_path_factory):
    """The settings of one gateway, for all the tests that do it no harm."""
    place = {
        "workspace": tmp_path_factory.mktemp("workspace"),
        "home": tmp_path_factory.mktemp("home"),
    }
    yield place
    with Sandbox(**place) as box:
        box.stop_gateway()


@pytest.fixture
def box(shared):
    with Sandbox(**shared) as box:
        yield box


@pytest.fixture
def place(tmp_path):
    """The settings of an empty workspace and a home that are this test's alone."""
    (tmp_path / "workspace").mkdir()
    return {"workspace": tmp_path / "workspace", "home": tmp_path / "home"}


@pytest.fixture
def open_box(request, place):
    """Opens sandboxes in `place`, and stops their gateways when the test ends."""
    opened = []

    def open_box(**changes):
        chosen = place | changes
        backend = Settings.load(**chosen).backend
        if backend == "docker":
            request.getfixturevalue("image")
        opened.append((Sandbox(**chosen), chosen, backend))
        return opened[-1][0]

    yield open_box
    for box, chosen, backend in opened:
        box.close()
        if backend != "external":
            with Sandbox(**chosen) as janitor:
                janitor.stop_gateway()
