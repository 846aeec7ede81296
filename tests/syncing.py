"""The engine and the keeper on two plain folders, each in a process that can be killed."""

import multiprocessing
import os
import socket
from functools import partial
from multiprocessing.connection import wait

from cellblock.errors import CellblockError
from cellblock.injected.volume import editor, watch
from cellblock.injected.volume.keeper import Keeper
from cellblock.injected.volume.wire import Broken
from cellblock.settings import Settings
from cellblock.sync import host, survey
from cellblock.sync.engine import Engine
from cellblock.sync.report import Report
from cellblock.workspace import Workspace

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", Engine.__module__, Keeper.__module__])
SYSTEM_CALLS = (
    *("open", "write", "pread", "preadv", "lstat", "listdir", "rename", "unlink", "mkdir", "rmdir"),
    *("symlink", "fchmod", "utime", "fsync", "replace"),
)


def in_folder(path):
    """A socket's address is short, and a test's folder need not be."""
    return f"/proc/self/fd/{os.open(path, os.O_RDONLY)}/keeper.sock"


def connect(address):
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(address):
        connection.close()
        raise Broken("no keeper listens")
    return connection


def pause_at_system_calls(pipe, countdown):
    """When the countdown ends, say so before the next call, and wait to be told to go on."""

    def pausing(function):
        def call(*arguments, **options):
            if countdown.value > 0:
                countdown.value -= 1
                if countdown.value == 0:
                    pipe.send("paused")
                    pipe.recv()
            return function(*arguments, **options)

        return call

    for name in SYSTEM_CALLS:
        setattr(os, name, pausing(getattr(os, name)))
    editor._rename = pausing(editor._rename)


def run_keeper(pipe, countdown, folder, has_inotify):
    listener = socket.create_server(in_folder(folder), family=socket.AF_UNIX)
    queue = watch.new_queue() if has_inotify else None
    keeper = Keeper(str(folder / "volume"), [], queue, os.memfd_create("mark"))
    pause_at_system_calls(pipe, countdown)
    pipe.send("ready")
    keeper.serve(listener.accept()[0], listener.fileno(), lambda: listener.accept()[0])


def run_controller(pipe, countdown, folder, has_inotify, options):
    survey.SMALLEST_APPENDED = options.pop("smallest_appended", survey.SMALLEST_APPENDED)
    if not has_inotify:
        host.new_queue = lambda: None
    settings = settings_for(folder, **options)
    workspace = Workspace(settings)
    engine = Engine(workspace, settings, folder / "home" / "records")
    line = partial(connect, in_folder(folder))
    pause_at_system_calls(pipe, countdown)
    pipe.send("ready")
    while True:
        request, report = pipe.recv(), Report()
        try:
            if not request.get("only_for_host") or not engine.is_quiet():
                engine.step(line, workspace.history.entry("call"), report, **request)
        except CellblockError as error:
            pipe.send(error)
        else:
            pipe.send(report)


def settings_for(folder, **options):
    return Settings(workspace=folder / "host", home=folder / "home", **options)


class Process:
    def __init__(self, target, *arguments):
        self.pipe, theirs = PROCESSES.Pipe()
        self.countdown = PROCESSES.RawValue("i", 0)
        self._process = PROCESSES.Process(target=target, args=(theirs, self.countdown, *arguments))
        self._process.daemon = True
        self._process.start()
        theirs.close()
        assert self.pipe.recv() == "ready"
        self.is_dead = False

    def kill(self):
        if not self.is_dead:
            self._process.kill()
            self._process.join()
            self._process.close()
            self.pipe.close()
        self.is_dead = True


class Pair:
    """`host` and `volume` are the two trees. A process that was killed is started again on need."""

    def __init__(self, folder, has_inotify=lambda: True, **options):
        self.folder, self.host, self.volume = folder, folder / "host", folder / "volume"
        self.host.mkdir()
        self.volume.mkdir()
        self.options, self._has_inotify = options, has_inotify
        self._processes = {}
        settings = {key: value for key, value in options.items() if key != "smallest_appended"}
        self.workspace = Workspace(settings_for(folder, **settings))

    def process(self, name):
        """The keeper, or the controller of any other name."""
        if name not in self._processes or self._processes[name].is_dead:
            if name == "keeper":
                (self.folder / "keeper.sock").unlink(missing_ok=True)
                started = Process(run_keeper, self.folder, self._has_inotify())
            else:
                started = Process(run_controller, self.folder, self._has_inotify(), self.options)
            self._processes[name] = started
        return self._processes[name]

    def step(self, name="controller", pause=None, **request):
        """One pass. Returns its report or its error, or None if the controller was killed.

        `pause` is a process's name, a count of system calls, and what to do when it has made them.
        """
        keeper, controller = self.process("keeper"), self.process(name)
        if pause:
            self.process(pause[0]).countdown.value = pause[1]
        controller.pipe.send(request)
        outcome = None
        while outcome is None and not controller.is_dead:
            living = [each for each in (controller, keeper) if not each.is_dead]
            ready = wait([each.pipe for each in living], timeout=100)
            assert ready, "the pass hangs"
            speaker = next(each for each in living if each.pipe in ready)
            message = speaker.pipe.recv()
            if message != "paused":
                outcome = message
                continue
            if pause:
                pause[2](speaker)
            if not speaker.is_dead:
                speaker.pipe.send("go on")
        keeper.countdown.value = controller.countdown.value = 0
        return outcome

    def kill(self, name):
        if name in self._processes:
            self._processes[name].kill()

    def close(self):
        for process in self._processes.values():
            process.kill()

    def saved(self):
        """The content of every file in the history, and of every one that is held."""
        history = self.workspace.history
        with history.lock():
            old = history.database.execute("SELECT old_data FROM changes").fetchall()
            held = history.database.execute("SELECT new_data FROM held").fetchall()
        large = [path.read_bytes() for path in history.database.folder.glob("*-[0-9]*")]
        return {data for (data,) in (*old, *held) if data is not None} | set(large)
