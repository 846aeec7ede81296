"""Checks on what a cell put out. They run outside the timed part."""

from typing import Any

from contenders.interface import Contender, Lost, Session


def expect(found: Any, wanted: Any) -> None:
    if found != wanted:
        raise ValueError(f"Expected {wanted!r:.200}, found {found!r:.200}")


async def expect_text(session: Session, reply: Any, wanted: str) -> None:
    text = (await session.read(reply)).text
    if len(text) < len(wanted):
        raise Lost(f"{len(text):,} of {len(wanted):,} characters arrived")
    expect(text, wanted)


async def run_checked(session: Session, code: str, prints: str = "") -> None:
    await expect_text(session, await session.run(code), prints)


async def warm_session(contender: Contender, setup: str = "") -> Session:
    """A session that has shown that it works, and has run `setup`."""
    session = await contender.session(timed=False)
    await run_checked(session, f"{setup}\nprint('ready')", "ready\n")
    return session
