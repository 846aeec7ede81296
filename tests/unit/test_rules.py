"""Which rule a path gets from its name, and from what it holds."""

import json
import os
from pathlib import Path

import pytest

from cellblock.errors import InvalidSetting
from cellblock.workspace.rules import Rule, Rules
from projects import PRIVATE_KEY as KEY

BODY = KEY.split("\n")[1]


def rule(path, **lists):
    parts = tuple(path.rstrip("/").split("/"))
    return Rules(Path("/project"), **lists).of(parts, is_folder=path.endswith("/"))


def is_secret(path, text, **lists):
    return Rules(Path("/project"), **lists).is_secret(tuple(path.split("/")), text.encode())


DEFAULTS = {
    Rule.HIDDEN: """
        .env api/.env .ENV .env.local .env~ .env-prod prod.env src/.envrc .dev.vars
        secrets.toml .streamlit/secrets.toml credentials.json client_secret_12.apps.json token.json
        terraform.tfstate terraform.tfstate.backup prod.tfvars .kube/config .docker/config.json
        .pgpass .my.cnf .databrickscfg kaggle.json .ssh/known_hosts a/id_ed25519 config/master.key
        .env.swp .secrets.toml.swp secrets.toml~ #token.json# .#token.json token.json.bak
        secrets.toml___jb_tmp___ secrets.toml.tmp.12.34 node_modules/a/.env
        .e\u200cnv \u017fecrets.toml
    """,
    Rule.READ_ONLY: """
        .git .git/config .git/hooks/pre-commit .GIT/config src/.git/config .g\u200cit/config
        .cellblock/modules/a.py .hg/hgrc
    """,
    Rule.REVIEW: """
        .vscode/ .vscode/tasks.json a/b/.VSCode/settings.json CLAUDE.local.md docs/AGENTS.md
        .cargo/config.toml .github/workflows/ci.yml .mcp.json .npmrc mise.local.toml bare/HEAD
        src/pyvenv.cfg
    """,
    Rule.LOCAL: """
        .venv/bin/python a/node_modules/b/AGENTS.md src/__pycache__/a.pyc .pytest_cache/
        .main.py.swp sedA1b2C3 a.py___jb_tmp___ .goutputstream-AB12CD .cellblock-00ff.tmp
        .git/objects/pack/tmp_pack_a1B2c3
    """,
    Rule.ORDINARY: """
        main.py answers.key id_rsa_analysis.py id_rsa.pub .env.example .env.local.sample example.env
        .environment.yml config .docker/Dockerfile secrets.py tokens.json sediments main.py.bak
        .gitignore model/head/weights.bin prod.tfvars.example
    """,
}


@pytest.mark.parametrize("expected", DEFAULTS)
def test_the_defaults_apply_at_any_depth_and_in_any_spelling(expected):
    paths = DEFAULTS[expected].split()
    assert {path: rule(path) for path in paths} == dict.fromkeys(paths, expected)


def test_names_that_are_not_utf8_or_very_deep_are_judged_like_any_other():
    folder = os.fsdecode(b"caf\xe9")
    assert rule(f"{folder}/a.txt") is Rule.ORDINARY
    assert rule(f"{folder}/.env") is rule("a/" * 1500 + ".env") is Rule.HIDDEN


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.csv", ["a.csv", "raw/b.csv", "sub/raw/C.CSV"]),
        (" *.csv ", ["a.csv", "raw/b.csv", "sub/raw/C.CSV"]),
        ("./*.csv", ["a.csv"]),
        ("/a.csv", ["a.csv"]),
        ("raw/", ["raw/b.csv", "sub/raw/C.CSV"]),
        ("raw/*", ["raw/b.csv"]),
        ("sub/**/*.csv", ["sub/raw/C.CSV"]),
        ("/workspace/raw", ["raw/b.csv"]),
        ("/project/raw", ["raw/b.csv"]),
        ("take [1]", ["take [1]"]),
        ("*.{yml, yaml}", ["a.yml", "b.yaml"]),
        ("{a,{b,c}}.y*", ["a.yml", "b.yaml"]),
        ("[ab].y?l", ["a.yml"]),
        ("*.y*", ["a.yml", "b.yaml"]),
        ("{{name}}", ["{{name}}/x"]),
        ("CAFE\u0301", ["café"]),
    ],
)
def test_a_glob_matches_what_its_author_means(glob, expected):
    paths = ["a.csv", "raw/b.csv", "sub/raw/C.CSV", "take [1]", "a.yml", "b.yaml"]
    paths += ["{{name}}/x", "café"]
    assert [path for path in paths if rule(path, hide=[glob]) is Rule.HIDDEN] == expected


@pytest.mark.parametrize(
    "glob", ["../a", "~/.ssh", "!", ".", " ", "data\\secret.txt", "*.{yml", "{a,b}" * 20]
)
def test_a_glob_that_would_match_nothing_is_refused(glob):
    with pytest.raises(InvalidSetting):
        Rules(Path("/project"), hide=[glob])


def test_settings_add_to_the_defaults_and_lift_them():
    lists = {"hide": ["!a/.env"], "read_only": ["data"], "review": ["*.sh", "!.github"]}
    assert rule(".env", **lists) is Rule.HIDDEN
    assert rule("a/.env", **lists) is rule(".github/ci.yml", **lists) is Rule.ORDINARY
    assert rule("data/a.sh", **lists) is Rule.READ_ONLY
    assert rule("a.sh", **lists) is Rule.REVIEW
    assert rule("a.py", review=["."]) is Rule.REVIEW
    assert rule("a/.env", read_only=["."]) is Rule.HIDDEN


def test_lifting_git_lets_its_data_cross_and_nothing_that_it_obeys():
    expected = {
        Rule.ORDINARY: ".git/ .git/HEAD .git/ORIG_HEAD .git/index .git/objects/ab/cd "
        ".git/refs/stash .git/logs/HEAD .git/packed-refs .git/COMMIT_EDITMSG",
        Rule.READ_ONLY: ".git .git/config .git/CONFIG .git/hooks/pre-commit .git/info/attributes "
        ".git/commondir .git/config.worktree .git/modules/a/HEAD .git/worktrees/a/gitdir "
        ".git/objects/info/alternates src/.git/ src/.git/HEAD",
        Rule.REVIEW: ".git/rebase-merge/git-rebase-todo",
        Rule.LOCAL: ".git/index.lock .git/objects/ab/tmp_obj_x",
    }
    for wanted, paths in expected.items():
        found = {path: rule(path, read_only=["!.git"]) for path in paths.split()}
        assert found == dict.fromkeys(paths.split(), wanted)


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("deploy", KEY, True),
        ("notes.txt", "\ufeff" + KEY.replace("\n", "\r\n"), True),
        ("all.txt", "Key:\n" + KEY.replace("\n", "\nProc-Type: 4,ENCRYPTED\n\n", 1), True),
        ("values.yaml", "key: |\n  " + KEY.replace("\n", "\n  "), True),
        ("project-1a2b.json", json.dumps({"private_key": KEY}), True),
        ("sa.json", '{"type": "service_account", "private_key": "x"}', True),
        ("server.pem", "-----BEGIN CERTIFICATE-----\n-----BEGIN EC PRIVATE KEY-----", True),
        ("cacert.pem", "-----BEGIN CERTIFICATE-----\n" + BODY, False),
        ("parse.py", 'if line == "-----BEGIN PRIVATE KEY-----":\n    pass\n', False),
        ("answers.key", "1 B\n2 D\n3 photosynthesis\n", False),
        ("talk.key", "PK\x03\x04\x00", False),
        ("fernet.key", BODY, True),
        ("openai.txt", "sk-" + "a1" * 20 + "\n", True),
        (".mcp.json", '{"env": {"GITHUB_TOKEN": "abcdef123456"}}', True),
        (".mcp.json", '{"headers": {"Authorization": "Bearer abcdef123456"}}', True),
        (".mcp.json", '{"args": ["--api-key", "abcdef123456"]}', True),
        (".mcp.json~", '{"args": ["postgres://me:pw@db/x"]}', True),
        (".mcp.json", '{"command": "npx", "env": {"GITHUB_TOKEN": "${GITHUB_TOKEN}"}}', False),
        (".npmrc", "//example.org/:_authToken=abcdef123456", True),
        (".npmrc", "engine-strict=true", False),
        (".git/config", "url = https://me:pw@example.org/a.git", True),
        (".git/config", "url = https://t0ken@example.org/a.git", True),
        (".git/config", "extraheader = AUTHORIZATION: basic abc", True),
        (".git/config", "url = ssh://git@example.org:22/a.git", False),
        (".git/config", "url = git@example.org:a.git\nemail = me@example.org", False),
    ],
)
def test_a_secret_is_known_by_its_content(path, text, expected):
    assert is_secret(path, text) is expected


def test_only_the_owners_own_glob_lifts_a_secret_that_is_known_by_content():
    assert not is_secret("tests/keys/a.pem", KEY, hide=["!tests/keys"])
    assert is_secret(".env.example", KEY)
    assert is_secret(".git/config", "url = https://t0ken@example.org", hide=["!.git"])
