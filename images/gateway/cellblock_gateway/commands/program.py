"""Turns a new fork into a command's process, confined as a kernel is."""

import errno
import os
import signal
from typing import NoReturn

from cellblock_gateway.commands.requests import CANNOT_RUN, NOT_FOUND, Spawn
from cellblock_gateway.forkserver import folders, shared_memory
from cellblock_gateway.kernel import locales
from cellblock_gateway.system import linux, oom_score, process_tags


def become(request: Spawn, streams: list[int]) -> NoReturn:
    """Run the program, or else say why not on standard error and exit as a shell would."""
    command, code = request.command, CANNOT_RUN
    try:
        process_tags.assign(request.tag)
        shared_memory.mark_session()
        os.setsid()
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
        os.closerange(3, 1 << 20)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        linux.prctl(linux.PR_SET_DUMPABLE, 1)  # setuid() took away its own /proc files.
        oom_score.write(os.getpid(), oom_score.adjustment(oom_score.Rank.RUNNING, 0))
        folders.move_in(request.scratch_id)
        os.environ.update(TERM="dumb", PAGER="cat", GIT_PAGER="cat", PYTHONUNBUFFERED="1")
        os.environ.update(command.env)
        locales.adopt(command.env)
        os.chdir(command.cwd)
        os.environ["PWD"] = command.cwd
        try:
            if not command.argv[0]:  # Python would raise a ValueError.
                raise OSError(errno.ENOENT, "The program's name is empty")
            os.execvp(command.argv[0], command.argv)
        except OSError as error:
            code = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
            raise OSError(error.errno, error.strerror, command.argv[0]) from None
    except OSError as error:
        os.write(2, os.fsencode(f"cellblock: {error.filename or 'exec'}: {error.strerror}\n"))
    finally:
        os._exit(code)
