"""Displays that a cell clears as it goes must not pile up in the controller."""

import asyncio
import weakref

import pytest

from cellblock.artifacts.store import Store
from cellblock.kernel.execution import Cleared, Shown
from cellblock.models.calls import Display, Image
from cellblock.notebook.outputs import Recorder
from cellblock.output.events import HELD_BYTES, EventBuffer
from cellblock.settings import Settings

pytestmark = pytest.mark.anyio


class Bundle(dict):
    """Unlike a plain dict, it can be referred to weakly."""


@pytest.mark.parametrize(
    "part",
    [{"image": Image(mime="image/png", data=bytes(HELD_BYTES))}, {"json_output": "x" * HELD_BYTES}],
    ids=["image", "json"],
)
async def test_a_large_display_that_nobody_reads_holds_the_writer_back(part):
    events, display = EventBuffer(), Display(cell=0, **part)
    writer = asyncio.create_task(events.put(display))
    await asyncio.sleep(0)
    assert not writer.done()
    assert await events.get() is display
    await writer


async def test_a_notebook_run_lets_go_of_cleared_displays_and_still_updates_the_others(tmp_path):
    settings = Settings(home=tmp_path)
    recorder, alive = Recorder(Store(settings), settings), []
    recorder.begin_cell(0)
    await recorder.take(Shown("display_data", {"text/plain": "old"}, display_id="0"))
    await recorder.end_cell(1, None)
    recorder.begin_cell(1)
    for n in range(100):
        await recorder.take(Cleared(wait=True))
        await recorder.take(Shown("display_data", data := Bundle(n=n), display_id=str(n)))
        alive.append(weakref.ref(data))
    await recorder.take(Shown("update_display_data", {"text/plain": "new"}, display_id="0"))
    assert [bundle() for bundle in alive if bundle()] == [{"n": 99}]
    assert recorder.results()[0]["outputs"][0]["data"] == {"text/plain": ["new"]}
