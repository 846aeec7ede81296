"""Adding packages, and `image`. The only Python package index is one that the tests serve."""

import functools
import http.server
import io
import secrets
import threading
import zipfile

import pytest

from cellblock import CellblockError, Sandbox
from cellblock.backends.docker import image as images
from cellblock.backends.docker.engine import engine
from cellblock.settings import Settings

pytestmark = pytest.mark.timeout(600)


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder that the build's last pip, and no earlier step, takes for the whole index."""
    (site := tmp_path / "site").mkdir()
    handler = functools.partial(Quiet, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        options = f"\n--no-index\n--find-links http://127.0.0.1:{server.server_port}/"
        listed = images._packages
        monkeypatch.setattr(images, "_packages", lambda *a: listed(*a) and listed(*a) + options)
        yield site
        server.shutdown()


@pytest.fixture
def made(image):
    """Tags to remove. Ask for it before `open_box`, whose containers have to go first."""
    tags = []
    yield tags
    with engine() as api:
        for tag in tags:
            api.remove_image(tag, force=True)


@pytest.mark.slow
def test_packages_go_into_an_image_that_is_built_once(made, index, open_box, caplog):
    name = f"extra{secrets.token_hex(4)}"
    with zipfile.ZipFile(index / f"{name}-1.5-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "answer = 42")
        about = f"{name}-1.5.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.5\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    wanted = {"packages": f"{name}>=1,<2", "preload": []}
    assert open_box(**wanted).run(f"import {name}; {name}.answer").value == "42"
    made.append(images.ensure_image(Settings.load(**wanted)))
    assert caplog.text.count("building cellblock-gateway") == 1


def test_a_failed_build_names_the_package_and_leaves_the_running_gateway_alone(index, box, shared):
    box.run("x = 1")
    with (
        Sandbox(**shared, packages=["absent-package"]) as other,
        pytest.raises(CellblockError, match=r"(?s)could not be built.*absent-package"),
    ):
        other.run("1")
    assert box.run("x").value == "1"


@pytest.mark.parametrize("package", ["--index-url=x", "a; touch b", "a\n-e .", "../a", "a @ b"])
def test_a_malformed_package_is_refused_before_any_build(place, package):
    with pytest.raises(CellblockError, match=r"packages.*should be a package's name"):
        Sandbox(**place, packages=[package])


@pytest.mark.slow
def test_system_packages_go_into_the_image(made, open_box):
    wanted = {"system_packages": "hello, ed", "preload": []}
    assert open_box(**wanted).bash("hello; which ed").stdout == "Hello, world!\n/usr/bin/ed\n"
    made.append(images.ensure_image(Settings.load(**wanted)))


@pytest.mark.slow
def test_an_unknown_system_package_is_named_and_is_not_taken_for_a_pattern(open_box):
    with pytest.raises(CellblockError, match=r"Unable to locate package hel\.o"):
        open_box(system_packages=["hel.o"]).run("1")


@pytest.mark.parametrize("package", ["-oDebug=1", "jq; touch b", "jq-", "./a.deb", "?installed"])
def test_a_malformed_system_package_is_refused_before_any_build(place, package):
    with pytest.raises(CellblockError, match=r"system_packages.*should be a Debian package's"):
        Sandbox(**place, system_packages=[package])


def derived(image, made, instructions):
    made.append(tag := f"cellblock-test:{secrets.token_hex(4)}")
    with engine() as api:
        recipe = io.BytesIO(f"FROM {image}\n{instructions}".encode())
        list(api.build(fileobj=recipe, tag=tag, rm=True))
    return tag


@pytest.mark.slow
def test_a_users_own_image_is_run(made, open_box, image):
    box = open_box(image=derived(image, made, "ENV FLAVOUR=mine"), preload=[])
    assert box.bash("echo $FLAVOUR").stdout == "mine\n"


@pytest.mark.slow
def test_an_image_that_is_no_gateway_is_reported_with_its_last_words(made, open_box, image):
    box = open_box(image=derived(image, made, 'ENTRYPOINT ["echo", "something else"]'))
    with pytest.raises(CellblockError, match=r"(?s)ended as it started.*something else"):
        box.run("1")


@pytest.mark.parametrize("setting", ["packages", "system_packages"])
def test_packages_beside_an_own_image_are_refused_not_ignored(image, place, setting):
    with (
        Sandbox(**place, image=image, **{setting: ["graphviz"]}) as box,
        pytest.raises(CellblockError, match=f"`{setting}` cannot add"),
    ):
        box.run("1")
