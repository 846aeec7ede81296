"""What is protected unless the settings say otherwise: by name, by content and by location."""

import os
import re

from cellblock.workspace.opener import Parts, open_file

# What the host runs, or obeys, without being asked.
READ_ONLY = (
    *(".git", ".hg", ".githooks", ".husky", ".pre-commit-config.yaml", "lefthook.yml"),
    *(".github", ".gitea", ".forgejo", ".gitlab-ci.yml", ".circleci", ".buildkite"),
    *(".travis.yml", "azure-pipelines.yml", "bitbucket-pipelines.yml", "Jenkinsfile"),
    *(".vscode", "*.code-workspace", ".idea", ".zed", ".devcontainer", ".devcontainer.json"),
    *(".nvim.lua", ".exrc", ".dir-locals.el", ".direnv", "mise.toml", ".mise.toml"),
    *(".claude", ".codex", ".cursor", ".cursorrules", ".gemini", ".windsurf", ".continue"),
    *(".mcp.json", ".aider.conf.yml", "AGENTS.md", "CLAUDE.md", "GEMINI.md"),
    *(".cellblock", ".xcsh"),
)
HIDE = (
    *(".env", ".env.*", "*.env", "!.env*.example", "!.env*.sample", "!.env*.template"),
    *("!.env*.dist", "!example.env", "!sample.env", "!template.env"),
    *(".envrc", ".npmrc", ".pypirc", ".netrc", ".git-credentials", ".ssh", ".aws", ".gnupg"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "!id_*.pub"),
    *("*.key", "*.p12", "*.pfx", "*.ppk"),
)

# Large, and filled by tools. A scan enters one only when a glob in the settings names it.
UNSCANNED = frozenset({"node_modules", "site-packages", "__pycache__"})
UNSCANNED_IN_GIT = frozenset({"objects", "refs", "logs", "lfs", "rr-cache"})

_SNIFFED_BYTES = 1 << 20
_PRIVATE_KEY = rb"PRIVATE KEY-----"
_GIT_CREDENTIAL = (
    rb"(?i)https?://[^/\s@]+@|://[^/\s@:]*:[^/\s@]+@|(extraheader|pass(word)?|token|secret)[ \t]*="
)


def may_hold_secret(name: str) -> bool:
    return name == "config" or name.endswith(".pem")


def holds_secret(parent: int, name: str, folded: Parts) -> bool:
    """Most `.pem` files are public certificates, and most git configurations hold no password."""
    if folded[-1].endswith(".pem"):
        secret = _PRIVATE_KEY
    elif folded[-1] == "config" and ".git" in folded:
        secret = _GIT_CREDENTIAL
    else:
        return False
    try:
        with open_file(parent, name) as file:
            return re.search(secret, file.read(_SNIFFED_BYTES)) is not None
    except (PermissionError, BlockingIOError):
        return True  # Code could make it unreadable for one scan, and then readable again.
    except OSError:
        return False


def is_virtualenv(parent: int, name: str) -> bool:
    markers = (f"{name}/pyvenv.cfg", f"{name}/conda-meta")
    return any(os.access(marker, os.F_OK, dir_fd=parent) for marker in markers)
