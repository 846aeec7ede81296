"""The protocol between a controller and cellblock's gateway."""

import ast
import json
from pathlib import Path

import pytest

import cellblock
from cellblock.controller.table import HANDLERS
from cellblock.errors import Conflict, GatewayError
from cellblock.gateway import protocol
from cellblock.gateway.api import Api
from cellblock.gateway.gateway import read_about
from cellblock.gateway.protocol import Position
from cellblock.models.operations import OPERATIONS
from cellblock.sessions import losses
from cellblock.sessions.record import RecentCall, Record

ROOT = Path(__file__).parents[2]


def specs(about):
    return {"kernelspecs": {"python3": {"spec": {"metadata": {"cellblock": about}}}}}


def test_both_sides_have_the_same_protocol():
    theirs = ROOT / "images/gateway/cellblock_gateway/protocol.py"
    assert theirs.read_text() == Path(protocol.__file__).read_text()


@pytest.mark.parametrize("about", [{"instance": "old"}, {"protocol": protocol.VERSION + 1}])
def test_another_version_is_an_error_that_gives_the_cure(about):
    with pytest.raises(
        GatewayError, match=r"speaks version \d+ .* Build the gateway's image again"
    ):
        read_about(specs(about))


def test_a_stock_gateway_has_no_capabilities():
    assert read_about({"kernelspecs": {"python3": {"spec": {}}}}).capabilities == []


def test_a_garbled_description_is_a_clear_error():
    with pytest.raises(GatewayError, match="it sent no About"):
        read_about(specs({"protocol": protocol.VERSION, "capabilities": 7}))


@pytest.mark.parametrize(
    ("copy", "replaced_after", "last_cells", "point", "undone"),
    [
        (Position(5, 1), 0, 1, "after call 5", []),
        (Position(3, 1), 0, 1, "after call 3", [4, 5]),
        (Position(2, 1), 0, 1, "after cell 1 of call 2", [2, 3, 4, 5]),
        (Position(2, 2), 0, 2, "after call 2", [3, 4, 5, 6]),
        (Position(6, 1), 0, 2, "after cell 1 of call 6", []),
        (Position(1, 1), 4, 1, "after call 1", [5]),  # An earlier rescue has undone 2 to 4.
    ],
)
def test_a_rescue_names_the_calls_that_it_undid(copy, replaced_after, last_cells, point, undone):
    cells = {2: 2, 6: last_cells}
    recent = [RecentCall(n, cells.get(n, 1), f"step_{n}()") for n in range(1, 7)]
    record = Record(name="s", cwd=".", calls=6, recent_calls=recent, replaced_after=replaced_after)
    notice = losses.variables_restored(losses.KILLED, record, copy, in_mid_cell=True)
    assert f"stood {point}, since" in notice and notice.fields["calls_undone"] == len(undone)
    assert [n for n in range(1, 7) if f"call {n}: step_{n}()" in notice] == undone


def test_only_the_session_writes_its_record():
    package, writers = Path(cellblock.__file__).parent, set()
    for file in (*package.glob("sessions/*.py"), *package.glob("runs/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            is_written = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_written and ("record" in ast.unparse(node) or node.attr == "state"):
                writers.add(file.name)
    assert writers == {"session.py"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (json.dumps({"message": 'the file "é.txt" is open\x1b[2J'}), 'the file "é.txt" is open'),
        (json.dumps({"message": "x" * 5000}), "x" * 2000),
        ('{"message": 5}', ""),
        ("[" * 100_000, ""),
    ],
    ids=["escapes", "long", "no text", "deep"],
)
def test_a_refusal_s_reason_is_plain_bounded_text(body, reason):
    refusal = Api("http://gateway.invalid", None)._rejected(409, body, "/")
    assert (type(refusal), str(refusal)) == (Conflict, reason)


def test_every_operation_has_its_function():
    assert HANDLERS.keys() == {operation.name for operation in OPERATIONS}
