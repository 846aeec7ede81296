"""`cellblock repl`: a prompt whose cells run in one session."""

import codeop
import os
import re
import warnings
from contextlib import suppress
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.styles import Style
from pygments.lexers.python import PythonLexer

from cellblock.errors import CellblockError, StorageError
from cellblock.frontends.cli import streams, terminal
from cellblock.frontends.cli.client import Client
from cellblock.frontends.cli.image_saver import ImageSaver
from cellblock.frontends.cli.live import Block, CallView
from cellblock.models.calls import ExecuteRequest
from cellblock.models.operations import EXECUTE
from cellblock.settings import Settings
from cellblock.storage import private_folder

REPL_LINES = 20
INDENT = "    "
GREETING = "Python in the sandbox. Alt-Enter adds a line, Ctrl-C interrupts, Ctrl-D leaves."
COLOURS = {
    "prompt": "ansicyan bold",
    "pygments.keyword": "ansibrightblue",
    "pygments.name.builtin": "ansibrightcyan",
    "pygments.literal.string": "ansiyellow",
    "pygments.literal.number": "ansibrightblue",
    "pygments.comment": "ansibrightblack",
}


async def run_repl(
    client: Client, session: str | None, expand: bool, images: str | None, **where: Any
) -> None:
    saver, prompt = ImageSaver(client.settings, images), Prompt(client.settings)
    async with client.session(session) as name:

        async def run(code: str) -> None:
            request = ExecuteRequest.of(cells=[{"code": code}], session=name, **where)
            with CallView(
                [Block(REPL_LINES, expand, advice=" (Ctrl-O shows them)")], saver
            ) as view:
                view.result = await client.follow(EXECUTE, request, view.take)
            prompt.last_output = view.result.text

        await run("")  # A bad option, or no Docker, ends the command before anything is typed.
        terminal.console().print(terminal.literal(GREETING, "dim"))
        while not client.is_told_to_end:
            try:
                code = await client.cancellable(prompt.read())
                if re.fullmatch(r"(exit|quit)(\(\))?", code.strip()):
                    return
                if code.strip():
                    await run(code)
            except EOFError:
                return
            except CellblockError as error:
                if not client.is_told_to_end:
                    terminal.show_error(str(error))


class Prompt:
    """A multi-line editor, whose history is a private file in CELLBLOCK_HOME."""

    def __init__(self, settings: Settings) -> None:
        self.last_output = ""
        history = settings.home / "history"
        try:
            private_folder(settings.home)
            history.touch(0o600)
            os.chmod(history, 0o600)
        except OSError as error:
            raise StorageError(f"Cannot keep the history in {history}: {error.strerror}.") from None
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(_enter)
        keys.add("escape", "enter")(_new_line)
        keys.add("tab")(lambda event: event.current_buffer.insert_text(INDENT))
        keys.add("c-o")(self._expand)
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", ">>> ")],
            prompt_continuation=[("class:prompt", "... ")],
            multiline=True,
            key_bindings=keys,
            history=FileHistory(history),
            lexer=PygmentsLexer(PythonLexer),
            style=Style.from_dict(COLOURS),
            include_default_pygments_style=False,
        )

    async def read(self) -> str:
        """The next cell, or "" after Ctrl-C. Raises `EOFError` after Ctrl-D."""
        with suppress(KeyboardInterrupt):  # Ctrl-C drops what was typed.
            return await self._session.prompt_async(handle_sigint=False)
        return ""

    def _expand(self, _: KeyPressEvent) -> None:
        run_in_terminal(lambda: streams.out(self.last_output))


def is_finished(code: str) -> bool:
    """Whether Enter runs this. As at Python's own prompt, an empty line ends a block."""
    last = code.rpartition("\n")[2]
    if code.startswith("%%"):
        return not last.strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            is_whole = codeop.compile_command(code, symbol="exec") is not None
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        is_whole = not last.rstrip().endswith(":")  # A magic or `await`; the kernel will judge.
    is_in_block = re.search(r":\s*(#.*)?\n", code) and re.match(r"\s+\S", last)
    return is_whole and not is_in_block


def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.on_last_line and is_finished(buffer.text):
        buffer.validate_and_handle()
    else:
        _new_line(event)


def _new_line(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    opens_block = buffer.document.current_line_before_cursor.rstrip().endswith(":")
    buffer.newline(copy_margin=True)
    buffer.insert_text(INDENT * opens_block)
