"""Secrets that a name does not give away, known by the first bytes of the file."""

import re

# Raise this when more comes to count as a secret, so that what has crossed is judged again.
VERSION = 1
SNIFF_BYTES = 64 << 10
PEM_SNIFF_BYTES = 1 << 20  # The key may follow a whole bundle of certificates.

_ARMOUR = rb"PRIVATE KEY(?: BLOCK)?-----"
_GAP = rb"(?:\s|\\[rn]){0,99}+"
_HEADERS = rb"(?:[\w-]{1,20}: [^\n\\]{0,200}+" + _GAP + rb"){0,4}+"
# A key's body follows its armour. Code that only mentions the armour is no secret.
_ARMOUR_AND_BODY = re.compile(_ARMOUR + _GAP + _HEADERS + rb"[A-Za-z0-9+/]{32}")
_WHOLE_FILE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:-----BEGIN [A-Z0-9 ]{0,20}" + _ARMOUR + rb"|PuTTY-User-Key-File-"
    rb"|(?:#.*\n)*+AGE-SECRET-KEY-1|(?:sk-|gh[opsu]_|github_pat_|hf_|xox[bp]-)[\w-]{20,}+\s*+\Z)"
)
_GOOGLE_ACCOUNT = re.compile(rb'"type"\s*:\s*"(?:service_account|authorized_user)"')
_GOOGLE_SECRET = re.compile(rb'"(?:private_key|refresh_token)"\s*:\s*"[^"]')
_PASSWORD_IN_URL = rb"://[^/\s@:]{0,200}+:(?!\$)[^/\s@]{1,500}+@"
_IN_GIT_CONFIG = re.compile(
    rb"(?i)https?://[^/\s@]+@|(?:extraheader|pass(?:word)?|token|secret)[ \t]*=|" + _PASSWORD_IN_URL
)
# A field or an option with a telling name, whose value is written out and is no `${VARIABLE}`.
_IN_TOOL_CONFIG = re.compile(
    rb"(?i)(?:key|token|secret|password|auth(?:orization)?|[_-]pat)"
    rb"(?:\"?\s*+[:=]\s*+[\"']?|\",\s*+\")(?:bearer |basic )?+[\w+/.~=!@#%^&*-]{8}|"
    + _PASSWORD_IN_URL
)
_TOOL_CONFIGS = frozenset(
    {".mcp.json", "mcp.json", "mcp_config.json", "claude_desktop_config.json", "opencode.json"}
    | {".npmrc", ".yarnrc.yml", ".aider.conf.yml"}
)
_AGENT_FOLDERS = frozenset({".claude", ".codex", ".gemini", ".continue"})
_AGENT_CONFIGS = frozenset({"settings.json", "settings.local.json", "config.toml", "config.yaml"})
_RANDOM_TEXT = re.compile(
    rb"(?=[\w+/=-]{0,15}[\d+/=])[\w+/=-]{16}|[A-Za-z]{32}|[\x00-\x08\x0e-\x1f]"
)


def holds_secret(path: tuple[str, ...], head: bytes) -> bool:
    """Whether the file at this folded path, which starts with `head`, is a key or holds one."""
    name = path[-1]
    if _WHOLE_FILE.match(head):
        return True
    if b"PRIVATE KEY" in head and (name.endswith(".pem") or _ARMOUR_AND_BODY.search(head)):
        return True
    if name.endswith(".json") and _GOOGLE_ACCOUNT.search(head) and _GOOGLE_SECRET.search(head):
        return True
    if name.endswith(".key"):
        is_keynote = head.startswith(b"PK\x03\x04")
        return not is_keynote and _RANDOM_TEXT.search(head) is not None
    is_in_git = any(folder.endswith((".git", ".bare")) for folder in path[:-1])
    if is_in_git and name.startswith("config"):
        return _IN_GIT_CONFIG.search(head) is not None
    if name in _TOOL_CONFIGS or (name in _AGENT_CONFIGS and not _AGENT_FOLDERS.isdisjoint(path)):
        return _IN_TOOL_CONFIG.search(head) is not None
    return False


def is_likely_place(name: str) -> bool:
    """Whether a file of this folded name is worth opening where not all files can be read."""
    return name.endswith((".pem", ".key", ".json")) or name in _TOOL_CONFIGS or "." not in name
