"""Which tools a model is offered, and what it is told of each."""

import json

from cellblock.models.gateways import Description

MAX_LIST_CHARS = 200


def descriptions(sandbox: Description, *, has_own: bool) -> dict[str, str]:
    """The text for each tool that is offered. `has_own` says whether the client has a session."""
    if sandbox.kernel_mode == "per-call":
        state = "Each call has a new kernel: its cells share variables, and nothing is kept."
    elif has_own:
        state = "Variables are kept between calls, until `reset`; `session` names another kernel."
    else:
        state = "Variables are kept only between calls that give the same `session` name."
    limits = (
        f"{_surroundings(sandbox)}\nA call stops after `timeout` ({sandbox.timeout:g} s by "
        f"default). There is no stdin. Past {sandbox.max_output_bytes} bytes you get the output's "
        "head and tail. Files written to $ARTIFACTS are stored."
    )
    python = (
        f"Run Python cells, in order, in IPython. {state} You get printed text, each cell's last "
        f"value, and matplotlib plots as images.\n{limits}\n"
        "If a cell fails, earlier cells keep their effect and later ones are skipped. Run set-up "
        "again only if a result says that variables were lost.\n"
        f"These need no import:\n{sandbox.helpers}"
    )
    bash = "Run a bash command. `cd` and variables do not last beyond the call."
    if sandbox.tool_mode == "both":
        bash += " It runs where the python tool does, with the same files and limits."
    else:
        bash += f"\n{limits}"
    if sandbox.fallback:
        bash += f"\nPython is not offered: {sandbox.fallback}"
    texts = {
        "python": python,
        "bash": bash,
        "job": "For anything long, or a server, pass `background` to get a job. Here `read` its "
        "new output, `wait` for it, `write` to its stdin, or `kill` it. A python job keeps its "
        "session busy.",
        "notebook": "Change a Jupyter notebook, without running it. Name the cell by `cell_index` "
        "or `cell_id`; with neither, `insert` appends and `clear_outputs` clears all. `edit` sets "
        "`content` or `cell_type`. `move` needs `to_index`.",
        "notebook_read": "Show a notebook's outline, or with `cell_index` or `cell_id`, whole "
        "cells with outputs and plots.",
        "notebook_run": "Run a notebook's code cells until one fails, and save and show their "
        "outputs. A whole run starts afresh; one cell or a range goes on with its variables.",
        "artifact_read": "Read an artifact://... by lines, search it, or see it if it is an image. "
        "Use this when output was cut, and do not run the code again.",
        "files": "See the `history` of calls that changed the user's files, the `diff` of the "
        "newest, or `undo` it. `since` and `to` are ids from the history.",
        "session": "`list` sessions, `interrupt` a running call, or `close` a session. Before a "
        "risky step, `checkpoint` the variables under `name`, and `restore` them later, with "
        "`files` too if you ask. `fork` copies them into a new session, `name`. `export` saves "
        "what ran as a notebook."
        + (" Without `session`, this acts on your own." if has_own else ""),
    }
    withheld = {"ipy-only": ["bash"], "bash-only": ["python", "notebook_run"]}.get(
        sandbox.tool_mode, []
    ) + (["session"] if sandbox.kernel_mode == "per-call" else [])
    if sandbox.contained is False:  # It has no history, and runs no jobs.
        withheld += ["files", "job"]
    return {name: text for name, text in texts.items() if name not in withheld}


def _surroundings(sandbox: Description) -> str:
    if sandbox.contained is None:
        return "The gateway has not answered, so this may be no sandbox: take care with files."
    if not sandbox.contained:
        return "This is NOT a sandbox: code has its host's files and network, so take care."
    alias = f" (also {sandbox.workspace_alias})" if sandbox.workspace_alias else ""
    facts = [
        "This is a sandbox.",
        f"The user's files are in /workspace{alias}, and `cwd` is a folder there.",
        "/tmp and ~ are writable too, until the sandbox stops.",
    ]
    if sandbox.read_only:
        facts.append(f"Read-only: {_listed(sandbox.read_only)}.")
    if sandbox.hidden:
        facts.append(f"Secrets read as empty: {_listed(sandbox.hidden)}.")
    if reason := sandbox.hidden_because.get(".git"):
        facts.append(
            f"Git will not work: .git is hidden, since {json.dumps(reason[:MAX_LIST_CHARS])}. "
            "The user can lift that with !.git in the hide setting."
        )
    held = "All changes" if sandbox.review == ["."] else "Changes to CI, editor and agent settings"
    facts.append(f"{held} are held for the user's review.")
    if sandbox.allow_hosts:
        facts.append(f"The network reaches only {_listed(sandbox.allow_hosts)}.")
    else:
        facts.append("There is no network, so no pip install.")
    if sandbox.memory:
        facts.append(f"Memory: {sandbox.memory >> 20} MiB.")
    # Importing `backends` is slow, and an SDK that only connects to a server has no other need.
    from cellblock.backends.contents import PACKAGES, PROGRAMS

    facts.append(f"Installed: {' '.join(PACKAGES)}. Programs: {' '.join(PROGRAMS)}.")
    facts.append("Plots draw Chinese and Arabic as is: set no font, reshape nothing.")
    if sandbox.packages:
        facts.append(f"Also installed: {_listed(sandbox.packages)}.")
    return " ".join(facts)


def _listed(names: list[str]) -> str:
    """The shortest, as many as fit. They are quoted, since sandboxed code may have chosen them."""
    shown: list[str] = []
    for name in sorted(names, key=len):
        if len(json.dumps([*shown, name])) > MAX_LIST_CHARS:
            return f"{json.dumps(shown)} and more"
        shown.append(name)
    return json.dumps(shown)
