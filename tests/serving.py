"""A real `serve`, in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from waiting import eventually

TOKEN = "token-of-the-tests"
SERVE = """
from cellblock.frontends.http import connection, events, serve, server
from cellblock.settings import Settings
events.KEEP_ALIVE_SECONDS, server.FINISH_SECONDS = 0.3, 2
connection.STRANGER_SECONDS = 3
serve(Settings.load(), "127.0.0.1", 0)
"""


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    http: httpx.Client
    log: Path
    home: Path
    workspace: Path

    def audited(self, **wanted):
        entries = map(json.loads, (self.home / "audit.jsonl").read_text().splitlines())
        return [entry for entry in entries if wanted.items() <= entry.items()]

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


@contextmanager
def serving(settings, **variables):
    settings = {"token": TOKEN, **settings}
    env = {f"CELLBLOCK_{name.upper()}": str(value) for name, value in settings.items()}
    with (
        tempfile.NamedTemporaryFile() as stderr,
        subprocess.Popen(
            [sys.executable, "-c", SERVE], env=os.environ | env | variables, stderr=stderr
        ) as process,
    ):
        log = Path(stderr.name)

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(r"serving .* at (http://\S+)\n", log.read_text())

        try:
            url = eventually(announced, 60)[1]
            headers = {"authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
                yield Server(url, process, http, log, settings["home"], settings["workspace"])
        finally:
            process.terminate()
        assert process.wait(30) == 0
        assert "Traceback" not in log.read_text(), log.read_text()
