"""Installs what the build argument named on the command line lists. No shell reads the list."""

import os
import subprocess
import sys

from lists import split_list  # type: ignore[import-not-found]  # The build puts it beside this.


def install_from_debian(wanted: str) -> None:
    # Without Pattern-Only, apt takes a name that it does not know for a regular expression.
    options = ["--yes", "--no-install-recommends", "--no-remove", "-oAPT::Cmd::Pattern-Only=true"]
    os.environ["DEBIAN_FRONTEND"] = "noninteractive"
    run("apt-get", "update")
    run("apt-get", "install", *options, "--", *split_list(wanted))
    run("apt-get", "clean")


def install_with_pip(wanted: str) -> None:
    """Several lines are a requirements file, and one line is a list."""
    requirements = wanted if "\n" in wanted else "\n".join(split_list(wanted))
    run("sh", "/opt/cellblock/pip-install", "-r", "/dev/stdin", stdin=requirements)


def run(*command: str, stdin: str = "") -> None:
    if status := subprocess.run(command, input=stdin.encode()).returncode:
        sys.exit(status)


if __name__ == "__main__":
    argument = sys.argv[1]
    install = {"SYSTEM_PACKAGES": install_from_debian, "PACKAGES": install_with_pip}[argument]
    if wanted := os.environ.get(argument, "").strip():
        install(wanted)
