"""Every request here is aimed at a server that these tests started, on the engine's bridge."""

import functools
import http.server
import json
import ssl
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import trustme

from cellblock import CellblockError, Sandbox
from cellblock.backends.docker.engine import engine
from waiting import eventually

pytestmark = pytest.mark.timeout(600)  # The first test may have to build the proxy's image.

NAME = "host.docker.internal"  # The proxy's /etc/hosts maps it to the bridge's address.
FETCH = """
import ssl, urllib.request
def fetch(url):
    trust = ssl.create_default_context(cafile="ca.crt")
    try:
        return urllib.request.urlopen(url, context=trust).read().decode()
    except OSError as error:
        return str(error)
"""


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path.startswith("/to/"):
            self.send_response(302)
            self.send_header("Location", f"http://{self.path.removeprefix('/to/')}")
            self.end_headers()
        else:
            super().do_GET()


class Server(http.server.ThreadingHTTPServer):
    connections = 0

    def verify_request(self, *_):
        self.connections += 1
        return True


@contextmanager
def serving(address, folder, certificate=None):
    with Server((address, 0), functools.partial(Handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.port = server.server_address[1]
        server.host = f"{address}:{server.port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def net(image, tmp_path_factory):
    """A sandbox that may reach `listed` by address and `secure` by name, but not `unlisted`."""
    with engine() as api:
        address = api.inspect_network("bridge")["IPAM"]["Config"][0]["Subnet"].split("/")[0]
        address = address.removesuffix("0") + "1"
    site, workspace, home = (tmp_path_factory.mktemp(name) for name in ("site", "work", "home"))
    (site / "index.html").write_text("hello")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(workspace / "ca.crt")
    with ExitStack() as stack:
        try:
            listed = stack.enter_context(serving(address, site))
        except OSError:
            pytest.skip("the engine's bridge is not on this host, so no test server can be on it")
        unlisted = stack.enter_context(serving(address, site))
        secure = stack.enter_context(serving(address, site, authority.issue_cert(NAME)))
        hosts = [listed.host, f"*.docker.internal:{secure.port}"]
        box = stack.enter_context(Sandbox(workspace, home=home, allow_hosts=hosts))
        stack.callback(box.stop_gateway)
        box.run(FETCH).raise_for_status()
        yield SimpleNamespace(**locals())


def refusals(home):
    entries = map(json.loads, (home / "audit.jsonl").read_text().splitlines())
    return [host for e in entries if e["event"] == "network_refusal" for host in e["hosts"]]


def containers(workspace):
    with engine() as api:
        return api.containers(all=True, filters={"label": f"cellblock.workspace={workspace}"})


def test_a_listed_host_is_reached_by_http_and_by_https(net):
    result = net.box.run(
        f"fetch('http://{net.listed.host}'), fetch('https://{NAME}:{net.secure.port}')"
    )
    assert (result.value, result.notices) == ("('hello', 'hello')", [])
    assert net.box.bash(f"curl -sS http://{net.listed.host}").stdout == "hello"


@pytest.mark.parametrize(
    "url", ["http://{}", "https://{}", "http://LISTED/to/{}", "http://LISTED@{}"]
)
def test_an_unlisted_host_is_refused_told_of_and_audited(net, url):
    before = refusals(net.home)
    url = url.format(net.unlisted.host).replace("LISTED", net.listed.host)
    result = net.box.bash(f"curl -fsSL {url}")
    assert "403" in result.text
    assert net.unlisted.connections == 0
    [notice] = result.notices
    assert (notice.code, notice.fields["hosts"]) == ("network_refused", [net.unlisted.host])
    assert refusals(net.home) == [*before, net.unlisted.host]
    assert net.box.run("1").notices == []


def test_another_name_for_a_listed_address_is_refused(net):
    assert "403" in net.box.run(f"fetch('http://{NAME}:{net.listed.port}')").value


def test_the_gateway_still_has_no_route_of_its_own(net):
    before = net.listed.connections
    result = net.box.run(f"import socket; socket.create_connection({net.listed.server_address})")
    assert "Network is unreachable" in result.error.value
    assert net.listed.connections == before


def test_code_cannot_touch_the_proxys_socket_or_its_list_of_refusals(net):
    assert "Permission denied" in net.box.bash("ls /run/cellblock/egress").text


def test_a_newer_version_of_a_preloaded_library_is_imported_after_a_reset(net):
    (net.site / "simple/pandas").mkdir(parents=True)
    with zipfile.ZipFile(net.site / "simple/pandas/pandas-99.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pandas/__init__.py", "__version__ = '99.0'")
        about = "pandas-99.0.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: pandas\nVersion: 99.0\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    version = "import pandas; pandas.__version__"
    with net.box.session() as session:
        assert session.run(version).value != "'99.0'"
        index = f"-i http://{net.listed.host}/simple --trusted-host {net.listed.host}"
        assert "Successfully installed" in session.run(f"%pip install -U {index} pandas").text
        assert session.run(version, reset=True).value == "'99.0'"


def test_a_listed_name_with_a_private_address_is_refused_and_the_proxy_ends_with_the_gateway(
    net, open_box, place
):
    host = f"{NAME}:{net.unlisted.port}"
    result = open_box(allow_hosts=[host], preload=[]).bash(f"curl -sS http://{host}")
    assert "not allowed by the allow_hosts setting" in result.stdout
    assert (net.unlisted.connections, refusals(place["home"])) == (0, [host])

    running = containers(place["workspace"])
    [gateway] = [c for c in running if "cellblock.gateway" in c["Labels"]]
    named = {mount.get("Name") for c in running for mount in c["Mounts"]}
    volumes = {name for name in named if name and not name.startswith("cellblock-")}
    assert (len(running), len(volumes)) == (2, 2)
    with engine() as api:
        api.kill(gateway["Id"])
        eventually(lambda: not containers(place["workspace"]))
        eventually(lambda: volumes.isdisjoint(v["Name"] for v in api.volumes()["Volumes"] or ()))


@pytest.mark.parametrize("host", ["*", "*.org", "http://a.example", "a.example\nb", "a b", "a:0"])
def test_a_malformed_host_is_named_and_the_running_gateway_is_untouched(net, host):
    with pytest.raises(CellblockError, match=r"allow_hosts.*should be a host"):
        Sandbox(net.workspace, home=net.home, allow_hosts=[host])
    assert net.box.run("callable(fetch)").value == "True"
