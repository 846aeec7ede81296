"""Installs the build argument PACKAGES. It goes to pip as a file, so no shell reads it."""

import os
import re
import subprocess

wanted = os.environ.get("PACKAGES", "").strip()
if wanted:
    if "\n" not in wanted:
        # A comma before a comparison, or between extras, is part of one requirement.
        wanted = re.sub(r",(?!\s*[<>=~!])(?![^\[]*\])", "\n", wanted)
    install = ["sh", "/opt/cellblock/pip-install", "-r", "/dev/stdin"]
    raise SystemExit(subprocess.run(install, input=wanted.encode()).returncode)
