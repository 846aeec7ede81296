"""Which tools a model is offered, and what it is told of each."""

import json

from cellblock.models.gateways import Description


def descriptions(sandbox: Description, *, has_own: bool) -> dict[str, str]:
    if sandbox.kernel_mode == "per-call":
        state = "Each call has a new kernel: its cells share variables, and nothing is kept."
    elif has_own:
        state = "Variables are kept between calls; `session` names a separate kernel."
    else:
        state = "Variables are kept only between calls that give the same `session` name."
    limits = (
        f"{_surroundings(sandbox)}\nA call stops after `timeout` ({sandbox.timeout:g} s by "
        f"default). There is no stdin. Past {sandbox.max_output_bytes} bytes you get the output's "
        "tail, and an artifact:// id for artifact_read. Files written to $ARTIFACTS are stored."
    )
    python = (
        f"Run Python cells, in order, in IPython. {state} You get printed text, each cell's last "
        "value, and plots as images (one too large to show is stored: draw it smaller).\n"
        f"{limits}\nIf a cell fails, earlier cells keep their effect and later ones are skipped: "
        "fix it and go on from there. Run set-up again only if a result says that variables were "
        f"lost.\nThese need no import:\n{sandbox.helpers}"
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
        "notebook": "Change a Jupyter notebook, without running it. `edit` replaces a cell's "
        "source with `content`, `insert` adds a cell, `delete` removes one, and `create` makes an "
        "empty notebook. Name the cell by `cell_index` or `cell_id`.",
        "notebook_read": "Show a notebook's outline, one line a cell, or with `cell_index` or "
        "`cell_id`, whole cells and their outputs.",
        "notebook_run": "Run a notebook's code cells and save their outputs in it. It stops at a "
        "cell that fails, and keeps the outputs so far. See them with notebook_read.",
        "artifact_read": "Read stored text (artifact://...) by lines, or search it. Use this "
        "when output was cut, and do not run the code again.",
        "session": "`list` sessions, `interrupt` a running call, or `close` a session. Before a "
        "risky step, `checkpoint` the variables under `name`, and `restore` them later; files "
        "are not rolled back. `fork` copies them into a new session, `name`."
        + (" Without `session`, this acts on your own." if has_own else ""),
    }
    withheld = {"ipy-only": ["bash"], "bash-only": ["python", "notebook_run"]}.get(
        sandbox.tool_mode, []
    ) + (["session"] if sandbox.kernel_mode == "per-call" else [])
    return {name: text for name, text in texts.items() if name not in withheld}


def _surroundings(sandbox: Description) -> str:
    if sandbox.contained is None:
        return "The gateway has not answered, so this may be no sandbox: take care with files."
    if not sandbox.contained:
        return "This is NOT a sandbox: code has its host's files and network, so take care."
    hosts = ", ".join(sandbox.allow_hosts)
    return (
        "This is a sandbox. The user's files are in /workspace. /tmp is not writable: use "
        "tempfile or $TMPDIR. "
        + (f"The network reaches only {hosts}." if hosts else "There is no network, and no pip.")
        + (f" These files read as empty: {json.dumps(sandbox.hidden)}." if sandbox.hidden else "")
    )
