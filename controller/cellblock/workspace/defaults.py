"""What each list holds unless the settings say otherwise. docs/files.md gives the reasons."""

import glob
import re
from pathlib import Path

HIDE = (
    *(".env", ".env[._-]*", "*.env", ".envrc", ".envrc.*", ".dev.vars", ".dev.vars.*"),
    *("secrets.{toml,json,yaml,yml}", ".secrets", ".secrets.{toml,json,yaml,yml}"),
    *("credentials.json", ".credentials.json", "application_default_credentials.json"),
    *("client_secret*.json", "token.{json,pickle}", "kaggle.json", ".databrickscfg"),
    *("*.tfstate", "*.tfstate.*", "*.tfvars", "*.tfvars.json", ".terraformrc", ".vault-token"),
    *(".ssh", ".gnupg", ".aws", ".azure", ".kube", "kubeconfig", "*.kubeconfig", ".s3cfg", ".boto"),
    *("**/.docker/config.json", ".dockercfg", "**/.config/{gcloud,gh}", "**/.codex/auth.json"),
    *(".pypirc", ".netrc", "_netrc", ".git-credentials", "**/.cargo/credentials{,.toml}"),
    *(".pgpass", ".my.cnf", ".mylogin.cnf", ".htpasswd"),
    *("id_{rsa,dsa,ecdsa,ed25519}{,_sk}", "*.{p12,pfx,ppk,jks,keystore,kdbx}"),
    "*{secret,private,master,token,api}*.key",
    *("!.{env,dev.vars}*[._-]{example,sample,template,dist}", "!{example,sample,template}.env"),
)

READ_ONLY = (".git", ".hg", ".jj", ".svn", ".cellblock", ".xcsh")

# What the host runs, or obeys, without being asked.
REVIEW = (
    *(".githooks", ".husky", ".pre-commit-config.yaml", ".gitmodules", ".lefthook"),
    "{,.}lefthook{,-local}.{yml,yaml,toml,json}",
    *(".github", ".gitea", ".forgejo", ".gitlab-ci.yml", ".circleci", ".buildkite", ".drone.yml"),
    *(".travis.yml", "azure-pipelines.yml", "bitbucket-pipelines.yml", "Jenkinsfile"),
    *(".woodpecker", ".woodpecker.yml"),
    *(".vscode", "*.code-workspace", ".idea", ".zed", ".devcontainer", ".devcontainer.json"),
    *(".helix", ".nvim.lua", ".lazy.lua", ".nvimrc", ".vimrc", ".exrc", ".dir-locals.el"),
    *("{,.}mise{,.*}.toml", ".mise", ".cargo", ".npmrc", ".yarnrc", ".yarnrc.yml", ".pnpmfile.cjs"),
    *(".Rprofile", ".gdbinit", ".lldbinit"),
    # These would turn a folder of the host's into a virtualenv, or into one that no longer crosses.
    *("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"),
    *(".claude", ".codex", ".cursor", ".gemini", ".windsurf", ".continue", ".roo", ".kiro"),
    *(".agents", ".opencode", "opencode.json", ".cursorrules", ".windsurfrules", ".clinerules"),
    *(".mcp.json", ".aider.conf.yml", "{AGENTS,CLAUDE,GEMINI}{,.local,.override}.md"),
)

# What the next `scripts/up` or `docker compose up` runs or builds from, in cellblock's checkout.
OWN_FILES = ("controller", "images", "scripts/up", "compose.yaml", "compose.override.yaml")

# Each side keeps its own of these folders, and of any folder that holds one of the markers.
LOCAL_FOLDERS = frozenset(
    {"node_modules", "site-packages", ".venv", ".tox", ".nox", ".direnv", ".terraform"}
    | {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".ipynb_checkpoints"}
)
ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
LOCAL_MARKERS = ENVIRONMENT_MARKERS | {"CACHEDIR.TAG"}

# What vim, Emacs, JetBrains, Chrome, GNOME, sed and cellblock call a file that they are saving.
# `sedA1b2C3` needs a capital to tell it from `sediments`.
EDITORS_DRAFT = re.compile(
    r"\..+\.sw[m-px]|\.#.+|#.+#|.+(___jb_(tmp|old)___|\.crswap)|\.goutputstream-\w{6}"
    r"|sed(?=.*[A-Z])[A-Za-z0-9]{6}|\.cellblock-[\w.]+\.tmp"
)
# A draft or a backup holds what its original does. The group that matches is the original's name.
COPY_OF = re.compile(
    r"\.(.+)\.(?:sw[m-px]|un~|kate-swp)|\.#(.+)|#(.+)#"
    r"|(.+?)(?:~|___jb_(?:tmp|old)___|\.(?:bak|backup|old|orig|save|crswap|tmp[.\w]*))"
)

# Git's locks, and objects that are still being written and so have not been checked for secrets.
GITS_DRAFT = re.compile(r".+\.lock|tmp_(obj|pack|idx|rev|mtimes|objdir)[-_].+|\.tmp-\d+-pack-.+")
# What crosses back from a `.git` that is lifted: git's data, and nothing that git obeys.
GIT_DATA = re.compile(
    r"objects|refs|reftable|logs|index|sharedindex\.\w+|packed-refs|shallow"
    r"|(\w+_)?head|\w+_(edit)?msg|merge_\w+|auto_merge|bisect_\w+"
)
# Where `core.hooksPath` is the workspace itself, these are what git runs.
GIT_HOOKS = (
    *("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit", "pre-merge-commit"),
    *("post-checkout", "post-merge", "pre-push", "pre-rebase", "post-rewrite", "pre-auto-gc"),
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "reference-transaction"),
    "post-index-change",
)
# The steps of an unfinished rebase can name commands, which `git rebase --continue` runs.
GIT_PLANS = frozenset({"rebase-merge", "rebase-apply", "sequencer"})


def own_install(root: Path) -> list[str]:
    """Globs for the parts of cellblock under `root`, where code could rewrite the policy."""
    package = Path(__file__).resolve().parents[1]
    paths = [package]
    if package.parent.name == "controller":
        paths += [package.parents[1] / name for name in OWN_FILES]
    if any(root.is_relative_to(path) for path in paths):
        return ["."]
    inside = (path.relative_to(root) for path in paths if path.is_relative_to(root))
    return [f"./{glob.escape(path.as_posix())}" for path in inside]
