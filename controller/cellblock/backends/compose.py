"""The appliance, in Compose's words. `scripts/write-compose` saves `document()` as compose.yaml."""

from collections.abc import Sequence
from typing import Any

from cellblock.backends import spec
from cellblock.backends.docker.render import (
    HOST_ALIAS,
    LOG_OPTIONS,
    NO_NEW_PRIVILEGES,
    tmpfs_options,
)
from cellblock.settings import XCSH_VARIABLES, Settings
from cellblock.workspace import MOUNT_POINT
from cellblock.workspace.opener import WORKSPACE_ALIAS

PORT = 8750
# The checkout's images/ folder, in the controller. The mount tells it where the checkout is.
LANDMARK = "/run/cellblock/landmark"
# The controller's image decides these, or they have no meaning for a gateway that Compose runs.
FIXED_SETTINGS = (
    *("home", "workspace", "url", "backend", "shared_gateway"),
    *("gateway_url", "gateway_token", "gateway_route", "gateway_idle_timeout"),
)
# No variable can say these to every Compose, so `scripts/up` gives them as `additions`.
SCRIPTED_SETTINGS = ("direct", "mounts", "pass_env", "pids", "image")

_LOCKED_DOWN = {
    "pull_policy": "never",
    "read_only": True,
    "cap_drop": ["ALL"],
    "security_opt": [NO_NEW_PRIVILEGES],
    "logging": {"driver": "json-file", "options": LOG_OPTIONS},
}
_HEALTH_TIMES = {"interval": "10s", "start_period": "30s"}


def document() -> dict[str, Any]:
    """The whole of compose.yaml."""
    settings = _settings_as_variables()
    gateway, proxy = spec.gateway(settings), spec.proxy(settings)
    # Only the gateway's own user can reach the socket.
    connect = f"setpriv --reuid {spec.GATEWAY_UID} socat -u /dev/null UNIX-CONNECT:{spec.SOCKET}"
    packages = {name.upper(): _variable(name) for name in ("packages", "system_packages")}
    environment = _controllers_environment()
    services = {
        "controller": _controller(environment),
        "gateway": _built("gateway", **packages)
        | service(gateway)
        | {"healthcheck": {"test": connect} | _HEALTH_TIMES},
        "proxy": {"profiles": ["proxy"]} | _built("proxy") | service(proxy),
        # scripts/up runs this, to have the settings checked before anything is mounted.
        "check": {
            "profiles": ["check"],
            "image": _image("controller"),
            "entrypoint": ["python3", "-I", "-m", "cellblock.frontends.appliance"],
            "environment": environment,
            "network_mode": "none",
        }
        | _LOCKED_DOWN,
    }
    names = ["state", *(m.name for m in gateway.mounts if isinstance(m, spec.Volume))]
    return {"services": services, "volumes": dict.fromkeys(names)}


def service(container: spec.ContainerSpec) -> dict[str, Any]:
    """A spec as a service. `docker/render.py` says the same to Docker, and a test compares them."""
    rendered = _LOCKED_DOWN | {
        "restart": "unless-stopped",
        "environment": container.environment,
        "volumes": [_mount(mount) for mount in container.mounts],
        "tmpfs": [f"{scratch.target}:{tmpfs_options(scratch)}" for scratch in container.scratch],
        "network_mode": "bridge" if container.has_network else "none",  # Not the controller's.
        "extra_hosts": [HOST_ALIAS] if container.has_network else None,
        "cap_add": list(container.capabilities),
        "init": True,
        "mem_limit": container.memory,
        "memswap_limit": container.memory,
        "cpus": container.cpus,
        "pids_limit": container.pids,
        "runtime": container.runtime,
        "ulimits": {"core": {"soft": 0, "hard": 0}},
    }
    return {key: value for key, value in rendered.items() if value}


def additions(
    settings: Settings, direct: Sequence[str], data: Sequence[spec.HostFolder], host_cpus: int
) -> dict[str, Any]:
    """What `SCRIPTED_SETTINGS` add to `document`. The paths are the host's, and are resolved."""
    container = spec.gateway(settings, direct, data)
    volumes = [_mount(mount) for mount in container.mounts]
    alias_is_gone = WORKSPACE_ALIAS not in spec.workspace_places(data)
    if alias_is_gone and all(mount.target != WORKSPACE_ALIAS for mount in container.mounts):
        # A second file can replace a mount, but not take it away.
        volumes.append({"type": "tmpfs", "target": WORKSPACE_ALIAS, "tmpfs": {"size": 4096}})
    gateway = {
        "environment": container.environment,
        "volumes": volumes,
        "pids_limit": container.pids,
        "cpus": min(settings.cpus, host_cpus),  # Docker refuses more than there are.
    }
    if settings.image:
        gateway["image"] = settings.image
    environment = {"HOST_WORKSPACE": str(settings.workspace), "HAS_ADDITIONS": "1"}
    controller = {"environment": dict.fromkeys(settings.pass_env) | environment}
    return {"services": {"controller": controller, "gateway": gateway}}


def _controller(environment: dict[str, str | None]) -> dict[str, Any]:
    ask = rf"exec 3<>/dev/tcp/127.0.0.1/{PORT} && printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3"
    own = {
        "restart": "unless-stopped",
        "depends_on": ["gateway"],
        "ports": [f"{_variable('bind', '127.0.0.1')}:{_variable('port', PORT)}:{PORT}"],
        "environment": environment,
        "volumes": [
            _bind(_variable("workspace", "./workspace"), str(MOUNT_POINT), read_only=False),
            _bind("./images", LANDMARK, read_only=True),
            "state:/var/lib/cellblock",
            f"socket:{spec.SOCKET.parent}",
        ],
        "tmpfs": ["/tmp:size=64m,mode=1777"],
        # To hand the state to the workspace's owner and become that user, who keeps none of these.
        "cap_add": ["CHOWN", "DAC_READ_SEARCH", "SETGID", "SETPCAP", "SETUID"],
        "stop_grace_period": "20s",
        "healthcheck": {"test": ["CMD", "bash", "-c", f"{ask} && grep -q ' 200 ' <&3"]}
        | _HEALTH_TIMES,
    }
    built = _built("controller")
    built["build"] |= {"context": ".", "dockerfile": "images/controller/Dockerfile"}
    return built | _LOCKED_DOWN | own


def _controllers_environment() -> dict[str, str | None]:
    """A variable with no value passes through from the host, or from .env, if it is set there."""
    ours = [name for name in Settings.model_fields if name not in FIXED_SETTINGS]
    xcsh = [variable for variable, name in XCSH_VARIABLES.items() if name in ours]
    passed = [*(f"CELLBLOCK_{name.upper()}" for name in sorted(ours)), *xcsh, "TZ"]
    about_the_host = {
        "HOST_WORKSPACE": _variable("workspace", "./workspace"),
        "HOST_HOME": "${HOME:-}",
        "HOST_CELLBLOCK_HOME": _variable("home"),
    }
    return about_the_host | dict.fromkeys(passed)


def _settings_as_variables() -> Settings:
    """The defaults, with Compose's own variable in place of each value that the spec uses."""
    defaults = Settings.model_construct()
    variables: dict[str, object] = {
        name: _variable(name, getattr(defaults, name) or "")
        for name in ("memory", "tmp_size", "cpus", "runtime")
    }
    for name in ("preload", "allow_hosts"):
        variables[name] = [_variable(name, ",".join(getattr(defaults, name)))]
    return defaults.model_copy(update=variables)


def _variable(name: str, default: object = "") -> str:
    return f"${{CELLBLOCK_{name.upper()}:-{default}}}"


def _image(name: str) -> str:
    return f"cellblock-{name}:{_variable('tag', 'compose')}"


def _built(name: str, **arguments: str) -> dict[str, Any]:
    arguments["BASE_IMAGE"] = _variable("base_image", Settings.model_fields["base_image"].default)
    if name != "proxy":
        arguments["PIP_INDEX_URL"] = "${PIP_INDEX_URL:-}"
    build = {"context": "images", "dockerfile": f"{name}/Dockerfile", "network": "host"}
    return {"image": _image(name), "build": build | {"args": arguments}}


def _mount(mount: spec.HostFolder | spec.Volume) -> str | dict[str, Any]:
    if isinstance(mount, spec.HostFolder):
        return _bind(str(mount.source), mount.target, read_only=mount.read_only)
    return f"{mount.name}:{mount.target}" + (":ro" if mount.read_only else "")


def _bind(source: str, target: str, *, read_only: bool) -> dict[str, Any]:
    # With no option at all, newer Compose makes a missing source, as root. Compose 1 does not know
    # create_host_path, so this repeats a default.
    options = {"read_only": read_only, "bind": {"propagation": "rprivate"}}
    return {"type": "bind", "source": source, "target": target} | options
