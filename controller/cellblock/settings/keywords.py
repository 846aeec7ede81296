"""The settings as keywords, so that an editor completes and checks `Sandbox(...)`."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict


class SettingKeywords(TypedDict, total=False):
    """Every setting but `workspace`, which is the first argument. A test holds the two together."""

    home: str | PathLike[str]
    url: str | None
    token: str | None
    log_level: Literal["debug", "info", "warning", "error"]
    ipc_trace: bool
    debug_startup: bool

    read_only: Sequence[str]
    hide: Sequence[str]
    review: Sequence[str]
    direct: Sequence[str]
    max_workspace_bytes: int | str
    max_workspace_entries: int
    max_history_bytes: int | str
    history_days: float

    backend: Literal["docker", "external", "local"]
    gateway_url: str | None
    gateway_token: str | None
    gateway_route: Literal["auto", "socket", "exec"]
    gateway_idle_timeout: float
    shared_gateway: bool
    skip_check: bool

    base_image: str
    image: str | None
    packages: Sequence[str]
    system_packages: Sequence[str]
    preload: Sequence[str]

    mounts: Sequence[str]
    pass_env: Sequence[str]
    allow_hosts: Sequence[str]
    memory: int | str
    tmp_size: int | str
    cpus: float
    pids: int
    runtime: str | None

    kernel_mode: Literal["session", "per-call"]
    tool_mode: Literal["both", "ipy-only", "bash-only"]
    timeout: float
    interrupt_grace: float
    start_timeout: float
    queue_timeout: float
    max_sessions: int
    idle_timeout: float
    sweep_interval: float
    heartbeat_interval: float
    rescue: bool
    max_checkpoints: int
    max_jobs: int
    max_job_seconds: float

    max_output_bytes: int | str
    max_media_bytes: int | str
    max_artifact_bytes: int | str
    max_store_bytes: int | str
    artifact_days: float

    server_hosts: Sequence[str]
