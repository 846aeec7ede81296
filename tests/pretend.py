"""A pretend gateway behind the real wire protocol, and a loop whose clock the test moves.

A cell is `VERB NUMBER`. `ok` ends at once, `wait` ends when it is released or interrupted,
`stuck` ignores interrupts, and `die` takes its kernel down.
"""

import asyncio
import itertools
import json
import struct
from collections import Counter
from contextlib import asynccontextmanager
from itertools import accumulate, pairwise

from pydantic_core import to_json
from websockets.exceptions import ConnectionClosed

from cellblock.backends import Backend
from cellblock.backends.backend import gateway_key
from cellblock.errors import Conflict
from cellblock.gateway.api import KernelGone, Unreachable
from cellblock.gateway.gateway import Gateway
from cellblock.gateway.protocol import About, Capability
from cellblock.injected import prelude
from cellblock.kernel.connection import Connection


class SteppedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now

    def tick(self, turns=1):
        for _ in range(turns):
            self.call_soon(self.stop)
            self.run_forever()

    def settle(self):
        self.tick()
        while self._ready:
            self.tick()

    def advance(self, seconds, step=0.5):
        end = self.now + seconds
        self.settle()
        while self.now < end:
            self.now = min(end, self.now + step)
            self.settle()


class Socket:
    def __init__(self, kernel):
        self.kernel, self.frames, self.transport = kernel, asyncio.Queue(), self

    async def send(self, frame):
        await asyncio.sleep(0)
        if self not in self.kernel.sockets:
            raise ConnectionClosed(None, None)
        offsets = struct.unpack_from("<5Q", frame, 16)
        header, _, _, content = (json.loads(frame[a:b]) for a, b in pairwise(offsets))
        self.kernel.hear(self, header, content)

    async def recv(self, decode):
        if (frame := await self.frames.get()) is None:
            raise ConnectionClosed(None, None)
        return frame

    def abort(self):
        if self in self.kernel.sockets:
            self.kernel.sockets.remove(self)
            self.frames.put_nowait(None)

    def say(self, kind, content, parent=None, metadata=None):
        header = {"msg_type": kind, "session": "kernel"}
        objects = (header, {"msg_id": parent}, metadata or {}, content)
        parts = [b"iopub", *(json.dumps(each).encode() for each in objects)]
        offsets = list(accumulate(map(len, parts), initial=8 * 7))
        if self in self.kernel.sockets:
            self.frames.put_nowait(struct.pack("<7Q", 6, *offsets) + b"".join(parts))


class PretendKernel:
    def __init__(self, host):
        self.host, self.id = host, str(next(host.ids))
        self.sockets, self.probes = [], []
        self.cell = None  # The verb, socket and request id of the one that is running.
        self.is_dead, self.hang_ups = False, 0
        self.session = None
        self.checkpoints = {}
        self.variables = []  # The numbers of the cells that it has begun.
        self.rescue_copy = None  # The variables that a crash goes back to, if a test sets them.

    def hear(self, socket, header, content):
        request, code = header["msg_id"], content.get("code", "")
        if self.is_dead:
            socket.say("status", {"execution_state": "dead"})
        elif header["msg_type"] == "interrupt_request":
            self.interrupt()
            socket.say("interrupt_reply", {})
        elif not code:
            self.probes.append((socket, request))
            if not self.cell:
                self.finish()
        elif content["silent"]:
            if code.startswith("__cellblock__.enter"):
                self.session = eval(code.removeprefix("__cellblock__.enter(**")[:-1])["session"]
                socket.say("display_data", {"data": {prelude.SETUP_REPORT: self.host.setup_report}})
            self.answer(socket, request, {"status": "ok"})
        else:
            self.begin(socket, request, *code.split())

    def begin(self, socket, request, verb, number):
        if any(k.cell and k.session == self.session for k in self.host.kernels.values()):
            self.host.faults.append(f"cell {number} overlapped another in its session")
        self.host.begun.append(int(number))
        socket.say("execute_input", {}, request)
        socket.say("stream", {"name": "stdout", "text": json.dumps(self.variables)}, request)
        self.variables.append(int(number))
        self.cell = (verb, socket, request)
        if verb == "ok":
            self.finish()
        elif verb == "die":
            self.die()

    def answer(self, socket, request, content):
        socket.say("execute_reply", content, request)
        socket.say("status", {"execution_state": "idle"}, request)

    def finish(self, status="ok"):
        if self.cell:
            self.answer(*self.cell[1:], {"status": status})
        for probe in self.probes:
            self.answer(*probe, {"status": "ok"})
        self.cell, self.probes = None, []

    def interrupt(self):
        if self.cell and self.cell[0] == "wait":
            self.finish("error")

    def die(self):
        self.is_dead, self.cell = True, None
        for socket in self.sockets:
            socket.say("status", {"execution_state": "dead"})

    def hang_up(self):
        self.hang_ups += 1
        for socket in list(self.sockets):
            socket.abort()

    def model(self):
        state = "dead" if self.is_dead else "busy" if self.cell else "idle"
        return {"id": self.id, "execution_state": state, "checkpoints": list(self.checkpoints)}


class Host:
    """Runs at most one gateway at a time, and notes what no controller should have done."""

    def __init__(self):
        self.ids, self.kernels = itertools.count(), {}
        self.api = None
        self.starts = 0
        self.begun, self.faults = [], []
        self.refusals = []  # Errors for the next requests for a kernel.
        self.setup_report = {"has_cwd": True}
        self.obstacle = None  # Why no kernel can be copied.
        self.outbox = []  # The `OutboxEntry` of each file in any $ARTIFACTS.

    def crash(self):
        for kernel in self.kernels.values():
            kernel.hang_up()
        self.api, self.kernels = None, {}

    def twice_begun(self):
        return [number for number, count in Counter(self.begun).items() if count > 1]


class PretendApi:
    url = "pretend://gateway"
    is_silent = False
    is_frozen = False  # Its kernels run on.

    def __init__(self, host):
        self.host = host

    async def request(self, method, path, body=None, seconds=0, shape=dict):
        await self._arrive()
        kernels = self.host.kernels
        match method, path.split("/kernels")[1].split("/")[1:]:
            case "POST", []:
                if self.host.refusals:
                    raise self.host.refusals.pop(0)
                kernel = PretendKernel(self.host)
                kernels[kernel.id] = kernel
            case "GET", []:
                return [kernel.model() for kernel in kernels.values()]
            case _, [kernel_id, *action]:
                kernel = self._find(kernel_id)
                if method == "DELETE":
                    if kernel.cell and kernel.hang_ups < 2:  # Else it could not be stopped.
                        self.host.faults.append(f"kernel {kernel.id} was ended in mid-cell")
                    kernels.pop(kernel_id).hang_up()
                elif action == ["restore"]:
                    if kernel.rescue_copy is None:
                        raise Conflict("there is none")
                    kernel.is_dead, kernel.variables = False, list(kernel.rescue_copy)
                elif action in (["checkpoint"], ["fork"]) and self.host.obstacle:
                    raise Conflict(self.host.obstacle)
                elif action == ["checkpoint"]:
                    kernel.checkpoints[body["name"]] = list(kernel.variables)
                elif action == ["delete_checkpoint"]:
                    del kernel.checkpoints[body["name"]]
                elif action == ["restart"]:
                    kernel.is_dead, kernel.variables = False, []
                elif action:
                    {"interrupt": kernel.interrupt, "kill": kernel.die}[action[0]]()
        model = kernel.model()
        await asyncio.sleep(0)
        return model

    @asynccontextmanager
    async def streaming(self, method, path, body):
        async def blocks():
            for entry in self.host.outbox:
                yield to_json(entry) + b"\n" + b"x" * entry.follows
            yield b"\n"

        await self._arrive()
        yield blocks()

    async def connect(self, kernel_id, seconds):
        await self._arrive()
        kernel = self._find(kernel_id)
        kernel.sockets.append(socket := Socket(kernel))
        return Connection(socket, "client")

    async def close(self):
        pass

    async def _arrive(self):
        await asyncio.sleep(0)
        if self.host.api is not self or self.is_frozen:
            raise Unreachable("The gateway does not answer.")

    def _find(self, kernel_id):
        if kernel_id not in self.host.kernels:
            raise KernelGone("There is no such kernel.")
        return self.host.kernels[kernel_id]


class PretendBackend(Backend):
    def __init__(self, host, settings, workspace):
        super().__init__(settings, workspace)
        self.host = host

    @property
    def key(self):
        return gateway_key(self.settings, self.settings.pids)

    async def health(self):
        await asyncio.sleep(0)
        if self.host.api and not (self.gateway and self.gateway.api is self.host.api):
            self.gateway = Gateway(
                self.host.api, About(capabilities=list(Capability)), self.folder / "outbox"
            )
        return self.gateway if self.host.api else None

    async def _find_or_start(self):
        if self.host.api and self.host.api.is_frozen:
            self.host.crash()
        while not (gateway := await self.health()):
            self.host.api = PretendApi(self.host)
            self.host.starts += 1
        return gateway

    async def shutdown(self):
        self.host.crash()
        self.invalidate()
        return True

    async def logs(self):
        return ""
