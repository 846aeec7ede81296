import re
import subprocess
import sys
from typing import Literal, get_origin, get_type_hints

import pytest

from cellblock.backends.environment import filtered
from cellblock.errors import InvalidSetting
from cellblock.settings import XCSH_VARIABLES, SettingKeywords, Settings
from examples import DOCS

PAGE = DOCS / "settings.md"


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("CELLBLOCK_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CELLBLOCK_BASE_IMAGE", raising=False)
    return tmp_path / "home/config.toml"


def test_keywords_beat_variables_which_beat_the_file_which_beats_a_front_door(config, monkeypatch):
    config.write_text("timeout = 2\npids = 200\nmax_sessions = 2")
    monkeypatch.setenv("CELLBLOCK_TIMEOUT", "3")
    monkeypatch.setenv("CELLBLOCK_PIDS", "300")
    settings = Settings.load({"max_sessions": 1, "idle_timeout": 1}, timeout=4, pids=None)
    chosen = (settings.timeout, settings.pids, settings.max_sessions, settings.idle_timeout)
    assert chosen == (4, 300, 2, 1)


def test_nothing_is_read_from_the_workspace(tmp_path, monkeypatch):
    (workspace := tmp_path / "workspace/.cellblock").mkdir(parents=True)
    for folder in (workspace, workspace.parent):
        (folder / "config.toml").write_text('backend = "local"')
        (folder / ".env").write_text("CELLBLOCK_BACKEND=local")
    monkeypatch.chdir(workspace.parent)
    assert (Settings.load().backend, Settings.load().workspace) == ("docker", workspace.parent)


def test_a_file_saved_on_windows_reads_the_same(config):
    config.write_bytes('\ufeffmemory = "1g"\r\nhide = ["é"]\r\n'.encode())
    assert (Settings.load().memory, Settings.load().hide) == (1 << 30, ["é"])


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("CELLBLOCK_PACKAGES", "a>=1,<2, b[x,y]", "packages", ["a>=1,<2", "b[x,y]"]),
        ("CELLBLOCK_HIDE", '[ "a,b"]', "hide", ["a,b"]),
        ("CELLBLOCK_HIDE", "[ab].key", "hide", ["[ab].key"]),
        ("CELLBLOCK_HIDE", "*.{a,b},~*", "hide", ["*.{a,b}", "~*"]),
        ("CELLBLOCK_MOUNTS", "/a,~/b", "mounts", ["/a", "~/b"]),
        ("CELLBLOCK_PRELOAD", "[]", "preload", []),
        ("CELLBLOCK_MEMORY", "1.5 GiB", "memory", 3 << 29),
        ("CELLBLOCK_RESCUE", "off", "rescue", False),
        ("CELLBLOCK_BACKEND", "", "backend", "docker"),
        ("CELLBLOCK_TOKEN", "abc\r", "token", "abc"),
        ("PI_PYTHON_GATEWAY_URL", "http://host:1/base/", "gateway_url", "http://host:1/base"),
        ("PI_PYTHON_GATEWAY_URL", "http://host", "backend", "external"),
        ("PI_PYTHON_GATEWAY_TOKEN", "abc", "gateway_token", "abc"),
        *(("PI_PY", text, "tool_mode", "bash-only") for text in ("0", "bash", "BASH")),
        *(("PI_PY", text, "tool_mode", "ipy-only") for text in ("1", "py")),
        *(("PI_PY", text, "tool_mode", "both") for text in ("mix", "both")),
        ("PI_PYTHON_SKIP_CHECK", "1", "skip_check", True),
        ("PI_PYTHON_IPC_TRACE", "1", "ipc_trace", True),
        ("PI_DEBUG_STARTUP", "1", "debug_startup", True),
    ],
)
def test_a_variable_is_read_as_people_type_it(monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    assert getattr(Settings.load(), name) == value


def test_the_images_split_a_list_by_the_same_rule():
    copies = ("controller/cellblock/settings", "images/gateway/cellblock_gateway")
    assert len({(DOCS.parent / folder / "lists.py").read_text() for folder in copies}) == 1


def test_our_own_variable_beats_that_of_xcsh_which_is_checked_too(monkeypatch):
    monkeypatch.setenv("CELLBLOCK_TOOL_MODE", "both")
    monkeypatch.setenv("PI_PY", "bash")
    assert Settings.load().tool_mode == "both"
    monkeypatch.setenv("PI_PY", "perl")
    with pytest.raises(InvalidSetting, match="PI_PY should be one of 0, bash, 1, py, mix, both"):
        Settings.load()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('kernel_mode = "fresh"', "kernel_mode: .*'session' or 'per-call'"),
        ('backend = "external"', "needs gateway_url"),
        *(
            (f'gateway_url = "{url}"', "gateway_url: should be a URL that starts http://")
            for url in ("localhost:8888", "http://", "http://host:port", "http://[::1", "unix://a")
        ),
        ('gateway_url = "http://host/?token=hush"', "gateway_url: should hold no query"),
        ('gateway_url = "http://:hush@host"', "gateway_url: should hold no query"),
        ('token = "hush hush"', "token: should be printable ASCII"),
        ("max_session = 2", "Unknown setting 'max_session'. Did you mean 'max_sessions'"),
        ("[cellblock]\ntimeout = 5", "Unknown setting 'cellblock'"),
        ("max_sessions = 0", "max_sessions: .*greater than 0"),
        ("timeout = nan", "timeout: .*finite"),
        ('memory = "lots"', "memory: .*512m or 4g"),
        ('packages = ["--index-url=x"]', "packages.0: .*a package's name"),
        ('allow_hosts = ["a.example:65535", "a.example:65536"]', "^[^;]*allow_hosts.1: .*port"),
        ("shared_gateway = false", "Shared Python gateway required; local gateways are disabled"),
        ('home = "/elsewhere"', "set it as CELLBLOCK_HOME"),
        ("backend = local", r"config.toml: .*line 1"),
    ],
)
def test_a_bad_setting_is_named_with_what_it_accepts(config, text, error):
    config.write_text(text)
    with pytest.raises(InvalidSetting, match=error) as raised:
        Settings.load()
    assert "hush" not in str(raised.value)


def test_the_sdks_keywords_are_the_settings():
    keywords = get_type_hints(SettingKeywords)
    assert keywords.keys() == Settings.model_fields.keys() - {"workspace"}
    for name, field in Settings.model_fields.items():
        if get_origin(field.annotation) is Literal or field.annotation is bool:
            assert keywords[name] == field.annotation


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        ("Sandbox()", "cellblock: building\n"),
        ("Sandbox(log_level='warning')", ""),
        ("logging.basicConfig(format='mine %(message)s'); Sandbox()", "mine building\n"),
    ],
)
def test_progress_is_printed_once_unless_it_is_turned_off(tmp_path, program, printed):
    (tmp_path / "workspace").mkdir()
    code = (
        f"import logging; from cellblock import Sandbox; {program}\n"
        "logging.getLogger('cellblock.backends').info('building')"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path / "workspace", capture_output=True, text=True
    )
    assert ran.stderr == printed


def test_the_docs_give_every_setting_with_its_default_and_every_variable(monkeypatch, tmp_path):
    rows = dict(re.findall(r"^\| `([a-z_]+)` \| (.*?) \|", PAGE.read_text(), re.MULTILINE))
    assert rows.keys() == Settings.model_fields.keys()
    written = {name: text.strip("`") for name, text in rows.items() if text.startswith("`")}
    monkeypatch.delenv("CELLBLOCK_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Settings(**written).model_dump() == Settings().model_dump()
    assert all(f"| `{variable}` |" in PAGE.read_text() for variable in XCSH_VARIABLES)


@pytest.mark.parametrize(
    ("name", "value", "in_a_container", "on_the_host"),
    [
        *((name, "x", True, True) for name in ("LANG", "TZ", "LC_ALL", "XDG_SEAT", "PI_MODE")),
        *((name, "/a", False, True) for name in ("PATH", "HOME", "PYTHONPATH", "XDG_DATA_HOME")),
        *(
            (name, "x", False, False)
            for name in (
                *("EDITOR", "OPENAI_API_KEY", "SSH_AUTH_SOCK", "CELLBLOCK_TOKEN", "PI_API_KEY"),
                *("PI_PYTHON_GATEWAY_URL", "PI_PYTHON_GATEWAY_TOKEN", "XDG_SESSION_COOKIE"),
                *("LC_Password", "PI_SECRET", "PI_SESSION_FILE"),
            )
        ),
        ("PI_DATABASE", "postgres://me:hush@host/db", False, False),
    ],
)
def test_the_hosts_environment_is_filtered(name, value, in_a_container, on_the_host):
    assert bool(filtered({name: value}, on_the_host=False)) == in_a_container
    assert bool(filtered({name: value}, on_the_host=True)) == on_the_host
    assert filtered({name: value}, [name], on_the_host=False) == {name: value}
