"""The controller: the one way in for every front door.

`controller.py` takes a request and finds its function in `table.py`. The other files hold those
functions by topic, and each is handed the `Parts`.
"""

# Importing a topic puts its functions into the table.
from cellblock.controller import artifacts, calls, files, gateway, jobs, notebooks, sessions  # noqa: F401
from cellblock.controller.controller import Controller

__all__ = ["Controller"]
