"""How the gateway reads a kernel: packets, pipes, and the order between the two."""

import asyncio
import json
import os
import socket
import struct
from contextlib import closing

import pytest

from cellblock_gateway.channel import MAX_PACKET, Channel, pack, start_mark
from cellblock_gateway.server.forks import Fork
from cellblock_gateway.server.link import Link
from cellblock_gateway.server.pipe import Pipe
from cellblock_gateway.server.relay import Relay

MARKER = b"\xff" + bytes(range(1, 16))


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@pytest.fixture
def pipe():
    pipe = Pipe("stdout", MARKER)
    yield pipe
    os.close(pipe.descriptor)
    os.close(pipe.write_end)


def test_a_packet_arrives_whole_however_it_is_cut(sockets):
    channel, parts = Channel(sockets[0]), [b"one", b"", b"three"]
    for byte in pack(parts):
        assert channel.poll() is None
        sockets[1].send(bytes([byte]))
    assert channel.poll() == parts


@pytest.mark.parametrize(("size", "parts"), [(MAX_PACKET + 1, 1), (8, 0), (8, 3), (4096, 65)])
def test_a_packet_with_an_impossible_head_ends_the_channel_at_once(sockets, size, parts):
    sockets[1].send(struct.pack("<II", size, parts))
    with pytest.raises(EOFError):
        Channel(sockets[0]).poll()


def test_text_behind_a_marker_waits_for_its_packet(pipe):
    os.write(pipe.write_end, start_mark(MARKER) + b"before" + MARKER + b"after")
    assert (pipe.take(), pipe.saw_a_start, pipe.take()) == ("before", True, "")
    pipe.at_marker = False
    assert pipe.take() == "after"


def test_a_character_waits_for_its_end_but_not_past_the_cell_s(pipe):
    taken = []
    for piece in (b"\xc3", b"\xa9\xc3"):
        os.write(pipe.write_end, piece)
        taken.append(pipe.take())
    assert [*taken, pipe.finish()] == ["", "é", "\ufffd"]


def relayed(sockets, *steps):
    """What a client hears of a kernel that prints each text, sends each route, and then dies."""
    heard = []

    async def deliver(messages):
        for _, (header, _, _, content) in messages:
            heard.append(json.loads(content).get("text") or json.loads(header)["msg_type"])

    async def run():
        ended = asyncio.get_running_loop().create_future()
        with closing(Relay()) as relay:
            stdout, stderr = (pipe.write_end for pipe in relay.pipes)
            relay.expect([b"{}"] * 4)
            os.write(stdout, start_mark(relay.marker))
            for step in steps:
                if isinstance(step, str):
                    os.write(stdout, step.encode())
                    continue
                for end in (stdout, stderr):
                    os.write(end, relay.marker)
                header = json.dumps({"msg_type": step.decode()}).encode()
                Channel(sockets[1]).send([step, header, b"{}", b"{}", b"{}"])
            os.close(stdout)
            os.close(stderr)
            ended.set_result("it was killed")
            await relay.run(Fork(2, 1, Link(sockets[0]), ended), deliver, list)
            await deliver(relay.remaining_output())

    asyncio.run(run())
    return heard


def test_prints_and_packets_keep_their_order_though_all_are_waiting_at_once(sockets):
    heard = relayed(sockets, "one", b"iopub", "two", b"shell", b"no such route", "three")
    assert heard == ["status", "execute_input", "one", "iopub", "two", "shell", "three"]


def test_a_cell_that_dies_in_silence_is_known_to_have_begun(sockets):
    assert relayed(sockets) == ["status", "execute_input"]


def test_a_cell_that_has_already_ended_is_not_announced(sockets):
    assert relayed(sockets, "one", b"idle") == ["one", "idle"]
