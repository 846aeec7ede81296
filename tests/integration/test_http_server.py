"""The HTTP server, as a client that is not our SDK meets it."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from cellblock import Sandbox, errors
from cellblock.client.token import server_token
from cellblock.client.wire import MAX_BODY_BYTES
from cellblock.frontends.http import gate, serve
from cellblock.models.operations import OPERATIONS
from cellblock.settings import Settings
from serving import TOKEN, serving
from waiting import eventually

EVENTS = {"accept": "text/event-stream"}
MCP_HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


@pytest.fixture(scope="module")
def server(shared):
    with serving(shared | {"server_hosts": "sandbox.example"}) as server:
        yield server


def call(code, **fields):
    return {"cells": [{"code": code}], **fields}


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"code", "message", "request"}
    assert error["request"] == response.headers["x-request-id"]
    return response.status_code, error["code"]


def connect(server, route, body=b"", *headers, length=None):
    client = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30)
    head = [f"{route} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {TOKEN}", *headers]
    head.append(f"Content-Length: {length or len(body)}\r\n\r\n")
    client.sendall("\r\n".join(head).encode() + body)
    return client


def test_every_route_but_health_needs_the_token(server):
    schema = server.http.get("/openapi.json").json()
    routes = [f"{m.upper()} {path}" for path, methods in schema["paths"].items() for m in methods]
    assert {operation.route for operation in OPERATIONS} < set(routes)
    for route in [*routes, "GET /openapi.json", "POST /mcp", "GET /nowhere"]:
        for wrong in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"):
            response = server.http.request(*route.split(), headers={"authorization": wrong})
            if route == "GET /healthz":
                assert response.status_code == 200
            else:
                assert refusal(response) == (401, "unauthorized")
    [entry] = server.audited(request=response.headers["x-request-id"])
    assert (entry["event"], entry["door"], entry["code"]) == ("refusal", "http", "unauthorized")
    assert TOKEN not in (server.home / "audit.jsonl").read_text()


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("host", "LocalHost:1", 200),
        ("host", "[::1]:8750", 200),
        ("host", "sandbox.example", 200),
        ("host", "other.example", 403),
        ("host", "localhost.other.example", 403),
        ("host", "[", 403),
        ("origin", "https://sandbox.example", 200),
        ("origin", "https://other.example", 403),
        ("origin", "null", 403),
    ],
)
def test_host_and_origin_are_checked(server, header, value, status):
    assert server.http.get("/v1/sessions", headers={header: value}).status_code == status


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("POST /v1/execute", b"{", 400, "not valid JSON"),
        ("POST /v1/execute", b"\xff", 400, "not valid JSON"),
        ("POST /v1/execute", b"[" * 10_000, 400, "not valid JSON"),
        ("POST /v1/execute", b"[]", 400, "JSON object"),
        ("POST /v1/execute", b"", 400, "cells: Field required"),
        ("POST /v1/execute", call("1", timout=1), 400, "timout"),
        ("POST /v1/execute", call("1", timeout=True), 400, "timeout"),
        ("POST /v1/execute", call("1", session="../a"), 400, "session"),
        ("POST /v1/execute", call("1", cwd="nowhere"), 404, "nowhere"),
        ("POST /v1/execute?session=a", call("1"), 400, "query"),
        ("POST /v1/sessions/a/interrupt", {"session": "b"}, 400, "path"),
        ("DELETE /v1/sessions/a%0Ab", b"", 400, "session"),
        ("GET /v1/files?path=a&path=b", b"", 400, "more than once"),
        ("GET /v1/files?path=%ff", b"", 400, "UTF-8"),
        ("GET /v1/sessions?all=1", b"", 400, "all"),
        ("GET /v1/execute", b"", 405, "POST"),
        ("GET /v1/sessions/", b"", 404, "no route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(server, route, body, status, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = server.http.request(*route.split(), content=content, headers=EVENTS)
    assert refusal(response)[0] == status
    assert words in response.json()["error"]["message"]
    if status == 400:
        assert len(server.audited(request=response.headers["x-request-id"])) == 1


def test_a_body_saved_with_a_bom_runs_under_the_clients_request_id(server):
    body = json.dumps(call("6 * 7"), indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    response = server.http.post("/v1/execute", content=body, headers={"x-request-id": "mine-1"})
    assert response.json()["value"] == "42"
    assert [e["event"] for e in server.audited(request="mine-1", door="http")] == ["call", "result"]


def test_a_nan_is_valid_json_with_a_notice_and_is_kept_in_the_text(server):
    code = "display({'application/json': [float('nan')]}, raw=True)"
    result = server.http.post("/v1/execute", json=call(code)).json()
    assert result["json_outputs"] == [[None]] and result["text"].startswith("[NaN]\n")
    assert [notice["code"] for notice in result["notice_details"]] == ["json_not_finite"]


def test_oversized_requests_are_refused(server):
    for route, size in ("POST /v1/execute", 1 << 27), ("PUT /v1/files/content?path=big", 1 << 31):
        with connect(server, route, length=size) as client:  # The body is never sent.
            assert client.recv(4096).startswith(b"HTTP/1.1 413")
    undeclared = (bytes(1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert refusal(server.http.post("/v1/execute", content=undeclared)) == (413, "too_large")
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=30) as client:
        client.sendall(b"GET / HTTP/1.1\r\nLong: ".ljust((128 << 10) + 1, b"a"))
        assert b'"message":"The request\'s head is over' in client.recv(4096)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("path", ["/v1/execute", "/mcp"])
def test_a_body_of_countless_values_is_refused_in_flat_memory(server, path):
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    keys = b"{%b}" % b",".join(b'"k%d":0' % n for n in range(1_100_000))
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # The peak starts again.
    before = peak()
    for body in keys, b"[%b[]]" % (b"[]," * 4_000_000):
        assert refusal(server.http.post(path, content=body)) == (413, "too_large")
    assert server.http.post(path, content=b'"' + b'\\"' * 6_000_000).status_code in (400, 406)
    assert peak() - before < 10 * len(keys)


def test_the_largest_real_request_is_not_taken_for_one_of_countless_values(server):
    cells = [{"code": 'f(["a", "b"], {1: 2})' * 10, "title": "t"}] * 1000
    body = {"cells": cells, "env": {f"V{n}": "x" for n in range(256)}, "cwd": "nowhere"}
    assert refusal(server.http.post("/v1/execute", json=body)) == (404, "not_found")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_silent_connections_are_closed_and_shut_nobody_out(place):
    with serving(place | {"skip_check": 1}) as server, ExitStack() as held:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        known = held.enter_context(connect(server, "GET /v1/artifacts"))
        answers = held.enter_context(known.makefile("rb"))
        assert b"200" in answers.readline()
        address = known.getpeername()
        silent = [held.enter_context(socket.create_connection(address, 30)) for _ in range(400)]
        silent[-1].sendall(b"GET /healthz HTTP/1.1\r\nSlow: ")
        assert server.http.get("/healthz").status_code == 200
        for client in silent:
            with suppress(ConnectionResetError):
                assert client.recv(1) == b""
        known.sendall(b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert b'{"text":"ok"}' in answers.read()


def test_a_broken_upload_leaves_the_file_as_it_was(server):
    (folder := server.workspace / "uploads").mkdir()
    (folder / "a").write_text("old")
    with connect(server, "PUT /v1/files/content?path=uploads/a", b"new", length=100):
        eventually(lambda: len([*folder.iterdir()]) == 2)
    eventually(lambda: len([*folder.iterdir()]) == 1)
    assert (folder / "a").read_text() == "old"


@pytest.mark.parametrize("accept", ["application/json", "text/event-stream"])
def test_hanging_up_interrupts_the_cell_and_keeps_its_state(server, accept):
    name = accept.partition("/")[0]
    code = f"import time; open('{name}', 'w').close(); time.sleep(600)"
    body = json.dumps(call(code, session=name, timeout=600)).encode()
    with connect(server, "POST /v1/execute", body, f"Accept: {accept}"):
        eventually((server.workspace / name).exists)
    assert server.http.post("/v1/execute", json=call("time", session=name)).json()["ok"]
    assert server.audited(session=name, event="result")[0]["status"] == "cancelled"
    server.http.delete(f"/v1/sessions/{name}").raise_for_status()


def test_a_quiet_stream_is_kept_alive_and_a_late_error_is_an_event(server):
    body, headers = call("import time; time.sleep(60)"), EVENTS | {"x-request-id": "quiet"}
    with server.http.stream("POST", "/v1/execute", json=body, headers=headers) as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines
        assert "has stopped" in server.http.delete("/v1/requests/quiet").text
        *_, name, data, _ = lines
    assert name == "event: error"
    assert json.loads(data.removeprefix("data: "))["error"]["code"] == "conflict"


def test_a_client_that_does_not_read_holds_the_cell_back_and_loses_nothing(server):
    code = "for i in range(60): print('x' * (1 << 20))\nopen('all-printed', 'w').close()"
    with Sandbox.connect(server.url, TOKEN) as box:
        events = box.stream(code, timeout=120)
        first = next(event for event in events if event.kind == "chunk")
        assert box.session().run(code.replace("all-", "other-"), timeout=120).ok
        assert not (server.workspace / "all-printed").exists()
        rest = sum(len(event.text) for event in events if event.kind == "chunk")
    assert len(first.text) + rest == 60 * ((1 << 20) + 1)


def test_metrics_count_requests_and_calls(server):
    before = server.metrics()
    server.http.post("/v1/execute", json=call("1 / 0"))
    after = server.metrics()
    for key in ("cellblock_calls_total", "error"), ("cellblock_requests_total", "execute", "200"):
        assert after[key] == before.get(key, 0) + 1


def test_a_stop_lets_short_calls_finish_and_answers_long_ones_as_cancelled(shared):
    wait = (
        "import os, time; open({!r}, 'w').close()\nwhile not os.path.exists({!r}): time.sleep(.01)"
    )
    with serving(shared) as server, ThreadPoolExecutor() as threads:
        calls = [
            threads.submit(server.http.post, "/v1/execute", json=call(wait.format(name, until)))
            for name, until in [("short", "stopping"), ("long", "never")]
        ]
        eventually(lambda: all((server.workspace / name).exists() for name in ("short", "long")))
        accept = {"accept": "application/json, text/event-stream"}
        client = server.http.post("/mcp", json=MCP_HELLO, headers=accept).headers["mcp-session-id"]
        with server.http.stream("GET", "/mcp", headers=accept | {"mcp-session-id": client}):
            server.process.send_signal(signal.SIGTERM)
            (server.workspace / "stopping").touch()
            assert [each.result().json()["status"] for each in calls] == ["ok", "cancelled"]
            assert server.process.wait(30) == 0
        assert server.log.read_text().count("\n") == 1, server.log.read_text()
        remote = Sandbox.connect(server.url, TOKEN)
        with remote, pytest.raises(errors.GatewayError, match="No controller answers"):
            remote.run("1")


def test_without_docker_notebooks_are_served_under_a_token_made_once(place, tmp_path):
    no_docker = f"unix://{tmp_path}/no-docker.sock"
    with serving(place | {"token": ""}, DOCKER_HOST=no_docker) as server:
        eventually(lambda: "no code can run yet" in server.log.read_text())
        with Sandbox(url=server.url, home=place["home"]) as box:
            assert box.notebooks.create("a.ipynb").total_cells == 0
            with pytest.raises(errors.GatewayError, match="Docker"):
                box.run("1")
        assert (place["home"] / "token").stat().st_mode & 0o777 == 0o600
        assert (place["home"] / "token").read_text() == server_token(Settings.load(**place))

        with httpx.Client(base_url=server.url, trust_env=False) as stranger:
            for _ in range(2 * gate.STRANGERS_LOGGED_A_MINUTE + 10):
                assert stranger.get("/v1/sessions").status_code == 401
        assert len(server.audited(code="unauthorized")) <= 2 * gate.STRANGERS_LOGGED_A_MINUTE


def test_a_port_in_use_gets_a_clear_error(place):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(errors.InvalidSetting, match=f"port {port}: Address already in use"):
            serve(Settings.load(**place), "127.0.0.1", port)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(
    open_box, place, tmp_path
):
    open_box()  # Its gateway is stopped afterwards.
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,"
        "response_schema_conformance,negative_data_rejection,unsupported_method"
    )
    with serving(place | {"timeout": 1}) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--checks", checks, "--seed", "1"]
        command += ["--phases", "fuzzing", "--mode", "all", "--max-examples", "15"]
        command += ["--generation-database", "none", "--no-shrink"]
        command += ["--suppress-health-check", "too_slow"]  # It times its own generator.
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.audited(event="result"), "no generated request ran any code"
