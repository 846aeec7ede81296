"""What a kernel may say through a cell's messages, all of which are untrusted."""

import pytest

from cellblock.kernel.execution import MAX_KERNEL_NOTICES, NOTICE_MIME, Cleared, Execution
from cellblock.kernel.wire import Message

STALE = {"code": "stale_module", "text": "Reload.", "fields": {"module": "m", "path": "m.py"}}


def notices(*sent):
    execution = Execution()
    messages = [Message("display_data", {"data": {NOTICE_MIME: each}}) for each in sent]
    return [output.notice for message in messages for output in execution.receive(message)]


def test_a_kernel_s_notice_keeps_its_code_and_known_fields():
    [notice] = notices(STALE | {"fields": STALE["fields"] | {"extra": 1}})
    assert (notice, notice.code, notice.fields) == ("Reload.", "stale_module", STALE["fields"])


def test_a_kernel_s_notice_is_one_short_clean_line():
    nasty = "a\x1b[2J\nb\x07" + "c" * 10_000
    [notice] = notices(STALE | {"text": nasty, "fields": {"module": nasty, "path": ""}})
    assert notice == notice.fields["module"] == "a b" + "c" * 492


@pytest.mark.parametrize(
    "sent",
    [
        *(None, "text", [], {}),
        *(STALE | {"code": code} for code in ("state_lost", [], None)),
        *(STALE | {"fields": fields} for fields in ({}, [], {"module": 1, "path": ""})),
        STALE | {"text": ["a"]},
    ],
)
def test_any_other_notice_is_malformed(sent):
    assert [notice.code for notice in notices(sent)] == ["malformed_message"]


def test_a_cell_raises_only_so_many_notices():
    assert len(notices(*[STALE] * 100)) == MAX_KERNEL_NOTICES


def test_a_widget_does_not_clear_the_cell_s_output():
    execution, clear = Execution(), Message("clear_output", {"wait": True})
    for request, outputs in (("an-id", []), ("", [Cleared(True)])):
        execution.receive(Message("comm_msg", {"data": {"state": {"msg_id": request}}}))
        assert execution.receive(clear) == outputs


@pytest.mark.parametrize(("sent", "taken"), [([], None), ({}, None), (None, None), (7, "7")])
def test_a_display_s_id_is_text_or_nothing(sent, taken):
    message = Message("update_display_data", {"data": {}, "transient": {"display_id": sent}})
    [shown] = Execution().receive(message)
    assert shown.display_id == taken
