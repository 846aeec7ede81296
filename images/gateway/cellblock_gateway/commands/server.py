"""Forks a process for each of the gateway's requests. It stays small, so that a fork is quick."""

import os
import signal
import socket
import traceback
from typing import NoReturn

import orjson

from cellblock_gateway.channel import Channel
from cellblock_gateway.commands import outbox
from cellblock_gateway.protocol import OutboxRequest


def main(link: socket.socket) -> None:
    gateway = Channel(link)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the children.
    while True:
        folder, request = gateway.receive()
        [pipe] = gateway.take_descriptors(1)
        try:
            if os.fork() == 0:
                link.close()
                _send_outbox(folder.decode(), OutboxRequest(**orjson.loads(request)), pipe)
        except OSError:
            traceback.print_exc()
        os.close(pipe)


def _send_outbox(folder: str, request: OutboxRequest, pipe: int) -> NoReturn:
    try:
        with open(pipe, "wb") as out:
            outbox.send(folder, request, out)
            out.write(b"\n")  # The end, which tells a whole answer from one that was cut short.
    finally:
        os._exit(0)
