"""The libraries still have each private name that we use."""

from pathlib import Path

import private_names
from private_names import HOST, PRELUDE, missing


def test_the_host_s_libraries_have_them():
    assert missing(HOST) + missing(PRELUDE) == []


def test_the_image_s_libraries_have_them(box):
    box.files.put("private_names.py", Path(private_names.__file__).read_bytes())
    assert box.bash("python3 private_names.py", timeout=120).stdout == "[]\n"


def test_a_name_that_has_gone_is_noticed():
    table = {"asyncio:BaseEventLoop": "_ready _read", "os": "_gone", "os:Gone": "", "gone": ""}
    assert missing(table) == ["asyncio:BaseEventLoop._read", "os._gone", "os:Gone", "gone"]
