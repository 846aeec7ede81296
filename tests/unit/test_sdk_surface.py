"""What an editor or a REPL can find out about the SDK without running it."""

import inspect

import pytest

from cellblock.frontends.sdk import blocking, sandbox, session, stores
from cellblock.frontends.tools import AsyncTools

TWINS = [
    (blocking.Sandbox, sandbox.AsyncSandbox),
    (blocking.Session, session.AsyncSession),
    (blocking.Artifacts, stores.AsyncArtifacts),
    (blocking.Files, stores.AsyncFiles),
    (blocking.Notebooks, stores.AsyncNotebooks),
    (blocking.Tools, AsyncTools),
]


def methods(cls):
    found = inspect.getmembers(cls, inspect.isroutine)
    return {name: method for name, method in found if not name.startswith("_")}


@pytest.mark.parametrize(("sync", "twin"), TWINS, ids=lambda cls: cls.__name__)
def test_a_sync_class_shows_each_method_of_its_twin_with_its_keywords_and_help(sync, twin):
    closed_by_the_sandbox = {"close"} if twin is AsyncTools else set()
    assert methods(sync).keys() == methods(twin).keys() - closed_by_the_sandbox
    for name, method in methods(sync).items():
        parameters = inspect.signature(method).parameters
        assert parameters == inspect.signature(getattr(twin, name)).parameters, name
        assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values()), name
        assert method.__doc__, name
