"""Why a session's variables can be lost, and the notices that tell of it. There is no I/O."""

from typing import NamedTuple

from cellblock.gateway.protocol import Position, RescueStopped
from cellblock.models.notices import Notice
from cellblock.sanitiser import sanitise
from cellblock.sessions.record import Record


class Cause(NamedTuple):
    """`code` is for a notice's `cause` field, and `words` go into its sentence."""

    code: str
    words: str  # They may quote sandboxed code.


# The codes of the notices that give the cause of a result's `state`.
ABOUT_VARIABLES = ("variables_lost", "variables_restored")

GATEWAY_GONE = Cause("gateway_gone", "the gateway was stopped or replaced")
OTHER_GATEWAY = Cause(
    "other_gateway", "the session was started on another gateway, with other settings"
)
RECORD_DAMAGED = Cause("record_damaged", "the session's record was damaged")
OUT_OF_DESCRIPTORS = Cause(
    "out_of_descriptors", "the session was released when there were too many open files"
)
KILLED = Cause("killed", "the cell would not stop, so its kernel was killed")
KILLED_AFTER_CUT_OFF = Cause("killed", "a cell that was cut off would not stop, and was killed")

CUT_OFF = Notice(
    "call_cut_off",
    "The previous call was cut off. Its cell has been stopped, and may have run in part.",
)
CONNECTION_LOST = Notice(
    "connection_lost",
    "The connection to the gateway was lost, so the cell was stopped. It may have run in part or "
    "in full, and some output may be missing.",
)
GATEWAY_SILENT = Notice(
    "gateway_silent",
    "The gateway does not answer, as when its container is paused. The cell has been told to "
    "stop, which it will when the gateway answers again. Until then it may run in part.",
)


def died(when: str, how: str) -> Cause:
    return Cause("died", f"the kernel died {when}: {how}")


def gateway_lost(reason: str) -> Cause:
    words = f"the gateway was lost in mid-cell, so the cell could not be stopped. {reason}"
    return Cause("gateway_gone", words.rstrip("."))


def evicted(limit: int) -> Cause:
    words = f"the session was evicted to stay within the limit of {limit} sessions"
    return Cause("evicted", f"{words} (the `max_sessions` setting)")


def idle(seconds: float) -> Cause:
    words = f"the session was idle for more than {seconds:g} seconds"
    return Cause("idle", f"{words} (the `idle_timeout` setting)")


def variables_lost(
    cause: Cause, no_rescue: str | None = None, checkpoints: list[str] | None = None
) -> Notice:
    """`no_rescue` is why there was no rescue copy, and `checkpoints` those that remain."""
    text = f"Earlier variables are lost: {cause.words}."
    if no_rescue:
        text += f" There was no rescue copy: {no_rescue}."
    if checkpoints:
        text += f" Checkpoints remain: {', '.join(checkpoints)}."
    return Notice("variables_lost", sanitise(text), cause=cause.code, checkpoints=checkpoints or [])


def rescue_stopped(stoppage: RescueStopped) -> Notice:
    after_call = stoppage.copy.call if stoppage.copy else None
    if after_call:
        outcome = f"would put them back to how they stood after call {after_call}"
    else:
        outcome = "would lose them"
    text = (
        f"The variables could not be copied for rescue before this call: {stoppage.obstacle}. "
        f"Until that is closed or has ended, a crash {outcome}."
    )
    return Notice("rescue_stopped", sanitise(text), after_call=after_call)


def variables_restored(
    cause: Cause, record: Record, copy: Position, in_mid_cell: bool, obstacle: str = ""
) -> Notice:
    """Says how far back the rescue went: each call whose work on the variables is gone.

    `obstacle` is why a newer copy was refused, if one was.
    """
    sent = {call.number: call.cells for call in record.recent_calls}
    if in_mid_cell and record.calls in sent:
        sent[record.calls] -= 1  # The cell that was lost is the result's own news.
    is_split = copy.call > record.replaced_after and sent.get(copy.call, 0) > copy.cell
    first = copy.call if is_split else max(copy.call, record.replaced_after) + 1
    last = record.calls if sent.get(record.calls, 1) else record.calls - 1
    undone = range(first, last + 1)

    if not copy.call:
        point = "at the session's start"
    elif is_split or (copy.call == record.calls and in_mid_cell):
        point = f"after cell {copy.cell} of call {copy.call}"
    else:
        point = f"after call {copy.call}"
    lines = [f"Variables were restored to how they stood {point}, since {cause.words}."]
    if obstacle:
        lines[0] += f" No later copy could be taken: {obstacle}."
    if undone:
        shown = [call for call in record.recent_calls if call.number in undone]
        count = "1 call" if len(undone) == 1 else f"{len(undone)} calls"
        which = "" if len(shown) == len(undone) else f" The last {len(shown)}:"
        lines[0] += f" That undid what {count} had done to them.{which}"
        lines += [f"  call {call.number}: {call.beginning}" for call in shown]
    text = "\n".join(lines) + ("\n" if undone else " ") + "Files were not rolled back."
    return Notice(
        "variables_restored",
        sanitise(text),
        cause=cause.code,
        after_call=copy.call,
        calls_undone=len(undone),
    )
