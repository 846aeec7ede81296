# The appliance, which docs/compose.md describes. Keep changes of your own in compose.override.yaml.
# scripts/write-compose makes this file from controller/cellblock/backends/{spec,compose}.py.
services:
  controller:
    image: cellblock-controller:${CELLBLOCK_TAG:-compose}
    build:
      context: .
      dockerfile: images/controller/Dockerfile
      network: host
      args:
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
        PIP_INDEX_URL: ${PIP_INDEX_URL:-}
    pull_policy: never
    read_only: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    logging:
      driver: json-file
      options:
        max-size: 5m
        max-file: '2'
    restart: unless-stopped
    depends_on: [gateway]
    ports: ['${CELLBLOCK_BIND:-127.0.0.1}:${CELLBLOCK_PORT:-8750}:8750']
    environment: &settings
      HOST_WORKSPACE: ${CELLBLOCK_WORKSPACE:-./workspace}
      HOST_HOME: ${HOME:-}
      HOST_CELLBLOCK_HOME: ${CELLBLOCK_HOME:-}
      CELLBLOCK_ALLOW_HOSTS:
      CELLBLOCK_ARTIFACT_DAYS:
      CELLBLOCK_BASE_IMAGE:
      CELLBLOCK_CPUS:
      CELLBLOCK_DEBUG_STARTUP:
      CELLBLOCK_DIRECT:
      CELLBLOCK_HEARTBEAT_INTERVAL:
      CELLBLOCK_HIDE:
      CELLBLOCK_HISTORY_DAYS:
      CELLBLOCK_IDLE_TIMEOUT:
      CELLBLOCK_IMAGE:
      CELLBLOCK_INTERRUPT_GRACE:
      CELLBLOCK_IPC_TRACE:
      CELLBLOCK_KERNEL_MODE:
      CELLBLOCK_LOG_LEVEL:
      CELLBLOCK_MAX_ARTIFACT_BYTES:
      CELLBLOCK_MAX_CHECKPOINTS:
      CELLBLOCK_MAX_HISTORY_BYTES:
      CELLBLOCK_MAX_JOB_SECONDS:
      CELLBLOCK_MAX_JOBS:
      CELLBLOCK_MAX_MEDIA_BYTES:
      CELLBLOCK_MAX_OUTPUT_BYTES:
      CELLBLOCK_MAX_SESSIONS:
      CELLBLOCK_MAX_STORE_BYTES:
      CELLBLOCK_MAX_WORKSPACE_BYTES:
      CELLBLOCK_MAX_WORKSPACE_ENTRIES:
      CELLBLOCK_MEMORY:
      CELLBLOCK_MOUNTS:
      CELLBLOCK_PACKAGES:
      CELLBLOCK_PASS_ENV:
      CELLBLOCK_PIDS:
      CELLBLOCK_PRELOAD:
      CELLBLOCK_QUEUE_TIMEOUT:
      CELLBLOCK_READ_ONLY:
      CELLBLOCK_RESCUE:
      CELLBLOCK_REVIEW:
      CELLBLOCK_RUNTIME:
      CELLBLOCK_SERVER_HOSTS:
      CELLBLOCK_SKIP_CHECK:
      CELLBLOCK_START_TIMEOUT:
      CELLBLOCK_SWEEP_INTERVAL:
      CELLBLOCK_SYSTEM_PACKAGES:
      CELLBLOCK_TIMEOUT:
      CELLBLOCK_TMP_SIZE:
      CELLBLOCK_TOKEN:
      CELLBLOCK_TOOL_MODE:
      PI_PY:
      PI_PYTHON_SKIP_CHECK:
      PI_PYTHON_IPC_TRACE:
      PI_DEBUG_STARTUP:
      TZ:
    volumes:
      - type: bind
        source: ${CELLBLOCK_WORKSPACE:-./workspace}
        target: /workspace
        read_only: false
        bind:
          propagation: rprivate
      - type: bind
        source: ./images
        target: /run/cellblock/landmark
        read_only: true
        bind:
          propagation: rprivate
      - state:/var/lib/cellblock
      - socket:/run/cellblock/socket
    tmpfs: ['/tmp:size=64m,mode=1777']
    cap_add: [CHOWN, DAC_READ_SEARCH, SETGID, SETPCAP, SETUID]
    stop_grace_period: 20s
    healthcheck:
      test:
        - CMD
        - bash
        - -c
        - exec 3<>/dev/tcp/127.0.0.1/8750 && printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3 && grep -q ' 200 ' <&3
      interval: 10s
      start_period: 30s
  gateway:
    image: cellblock-gateway:${CELLBLOCK_TAG:-compose}
    build:
      context: images
      dockerfile: gateway/Dockerfile
      network: host
      args:
        PACKAGES: ${CELLBLOCK_PACKAGES:-}
        SYSTEM_PACKAGES: ${CELLBLOCK_SYSTEM_PACKAGES:-}
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
        PIP_INDEX_URL: ${PIP_INDEX_URL:-}
    pull_policy: never
    read_only: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    logging:
      driver: json-file
      options:
        max-size: 5m
        max-file: '2'
    restart: unless-stopped
    environment:
      CELLBLOCK_PRELOAD: ${CELLBLOCK_PRELOAD:-numpy,pandas,matplotlib.pyplot}
      CELLBLOCK_ALLOW_HOSTS: ${CELLBLOCK_ALLOW_HOSTS:-}
      CELLBLOCK_DIRECT_FOLDERS: '[]'
      GIT_OPTIONAL_LOCKS: '0'
    volumes:
      - socket:/run/cellblock/socket
      - outboxes:/outbox
      - jobs:/run/cellblock/jobs
      - packages:/packages
      - workspace:/workspace
      - workspace:/mnt/data
      - egress:/run/cellblock/egress:ro
    tmpfs:
      - /tmp:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=1777,exec
      - /home/user:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=777,exec
      - /private:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=1333,exec
    network_mode: none
    cap_add: [CHOWN, KILL, SETGID, SETUID]
    init: true
    mem_limit: ${CELLBLOCK_MEMORY:-4294967296}
    memswap_limit: ${CELLBLOCK_MEMORY:-4294967296}
    cpus: ${CELLBLOCK_CPUS:-2}
    pids_limit: 2048
    runtime: ${CELLBLOCK_RUNTIME:-}
    ulimits:
      core:
        soft: 0
        hard: 0
    healthcheck:
      test: setpriv --reuid 60999 socat -u /dev/null UNIX-CONNECT:/run/cellblock/socket/gateway.sock
      interval: 10s
      start_period: 30s
  proxy:
    profiles: [proxy]
    image: cellblock-proxy:${CELLBLOCK_TAG:-compose}
    build:
      context: images
      dockerfile: proxy/Dockerfile
      network: host
      args:
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
    pull_policy: never
    read_only: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    logging:
      driver: json-file
      options:
        max-size: 5m
        max-file: '2'
    restart: unless-stopped
    environment:
      CELLBLOCK_ALLOW_HOSTS: ${CELLBLOCK_ALLOW_HOSTS:-}
    volumes: ['egress:/run/cellblock/egress']
    tmpfs: ['/tmp:size=16777216,mode=1777']
    network_mode: bridge
    extra_hosts: ['host.docker.internal:host-gateway']
    init: true
    mem_limit: 536870912
    memswap_limit: 536870912
    pids_limit: 256
    ulimits:
      core:
        soft: 0
        hard: 0
  check:
    profiles: [check]
    image: cellblock-controller:${CELLBLOCK_TAG:-compose}
    entrypoint: [python3, -I, -m, cellblock.frontends.appliance]
    environment: *settings
    network_mode: none
    pull_policy: never
    read_only: true
    cap_drop: [ALL]
    security_opt: ['no-new-privileges:true']
    logging:
      driver: json-file
      options:
        max-size: 5m
        max-file: '2'
volumes:
  state:
  socket:
  outboxes:
  jobs:
  packages:
  workspace:
  egress:
