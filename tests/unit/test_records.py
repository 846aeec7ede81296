"""The files of named sessions, as the sweep and the list of sessions see them."""

import os
import time
from unittest import mock

import pytest

from cellblock.sessions.record import Record
from cellblock.sessions.store import RecordFile, RecordStore
from cellblock.settings import Settings


def test_a_record_without_a_kernel_is_passed_over_until_it_changes_or_is_forgotten(tmp_path):
    records = RecordStore(Settings(home=tmp_path))

    def store(name, age, **fields):
        path = records.path(name, ".")
        path.write_text(Record(name=name, cwd=".", **fields).model_dump_json())
        os.utime(path, (time.time() - age,) * 2)

    def current():
        return sorted(record.name for record in records.current())

    store("live", 60, kernel="k")
    store("dormant", 60)
    store("woken", 60)
    assert current() == ["live"]
    with mock.patch.object(Record, "model_validate_json", wraps=Record.model_validate_json) as read:
        assert current() == ["live"] and read.call_count == 1

    store("woken", 0, kernel="k")
    assert current() == ["live", "woken"]
    assert [record.name for record in records.named("dormant")] == ["dormant"]
    with mock.patch("time.time", return_value=time.time() + 31 * 86400):
        assert current() == ["dormant", "live", "woken"]


def test_a_record_is_never_written_through_a_descriptor_that_was_given_up(tmp_path):
    file = RecordFile(tmp_path / "record.json", "s", ".")
    assert file.try_lock()
    file.unlock()
    with open(tmp_path / "unrelated", "wb"), pytest.raises(AssertionError):  # It has that number.
        file.write(Record(name="s", cwd="."))
    assert (tmp_path / "unrelated").read_bytes() == b""
