# The appliance. docs/compose.md describes it; scripts/up builds, protects and starts it.
# The gateway's policy is that of controller/cellblock/backends/spec.py, and a test compares them.

x-locked-down: &locked-down
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 5m, max-file: "2"}

x-workspace: &workspace
  type: bind
  source: ${CELLBLOCK_WORKSPACE:-./workspace}
  target: /workspace
  # Without an option here, newer Compose makes a missing source, as root. Compose 1 does not know
  # create_host_path, so this repeats a default.
  bind: {propagation: rprivate}

services:
  controller:
    <<: *locked-down
    image: cellblock-controller:${CELLBLOCK_TAG:-compose}
    build:
      context: .
      dockerfile: images/controller/Dockerfile
      network: host
      args:
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
        PIP_INDEX_URL: ${PIP_INDEX_URL:-}
    depends_on: [gateway]
    ports: ["${CELLBLOCK_BIND:-127.0.0.1}:${CELLBLOCK_PORT:-8750}:8750"]
    environment:
      CELLBLOCK_SERVER_HOSTS: controller,${CELLBLOCK_SERVER_HOSTS:-}
      CELLBLOCK_ALLOW_HOSTS: ${CELLBLOCK_ALLOW_HOSTS:-}
      # If compose.override.yaml was made for other values, the controller refuses to start.
      ASKED_FOR: ${CELLBLOCK_WORKSPACE:-}|${CELLBLOCK_READ_ONLY:-}|${CELLBLOCK_HIDE:-}|${CELLBLOCK_MOUNTS:-}
      # These pass through from the host, or from .env, when they are set there.
      CELLBLOCK_TOKEN:
      CELLBLOCK_MAX_SESSIONS:
      CELLBLOCK_IDLE_TIMEOUT:
      CELLBLOCK_READ_ONLY:
      CELLBLOCK_HIDE:
      CELLBLOCK_MEMORY:
      CELLBLOCK_KERNEL_MODE:
      CELLBLOCK_TOOL_MODE:
      CELLBLOCK_TIMEOUT:
      CELLBLOCK_RESCUE:
      CELLBLOCK_MAX_CHECKPOINTS:
      CELLBLOCK_MAX_OUTPUT_BYTES:
      CELLBLOCK_MAX_MEDIA_BYTES:
      CELLBLOCK_MAX_ARTIFACT_BYTES:
      CELLBLOCK_MAX_STORE_BYTES:
      CELLBLOCK_ARTIFACT_DAYS:
      CELLBLOCK_TMP_SIZE:
      CELLBLOCK_CPUS:
      CELLBLOCK_RUNTIME:
      PI_PY:
      TZ:
    volumes:
      - *workspace
      - state:/var/lib/cellblock
      - socket:/run/cellblock/socket
    tmpfs: ["/tmp:size=64m,mode=1777"]
    # To hand the volumes to the workspace's owner and become that user, who keeps none of these.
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
    <<: *locked-down
    image: cellblock-gateway:${CELLBLOCK_TAG:-compose}
    build:
      context: images
      dockerfile: gateway/Dockerfile
      network: host
      args:
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
        PACKAGES: ${CELLBLOCK_PACKAGES:-}
        SYSTEM_PACKAGES: ${CELLBLOCK_SYSTEM_PACKAGES:-}
        PIP_INDEX_URL: ${PIP_INDEX_URL:-}
    environment:
      CELLBLOCK_PRELOAD: ${CELLBLOCK_PRELOAD:-numpy,pandas,matplotlib.pyplot}
      CELLBLOCK_ALLOW_HOSTS: ${CELLBLOCK_ALLOW_HOSTS:-}
    volumes:
      - *workspace
      - socket:/run/cellblock/socket
      - outbox:/outbox
      - packages:/packages
      - egress:/run/cellblock/egress:ro
    network_mode: none
    tmpfs:
      - /tmp:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=1777,exec
      - /home/user:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=777,exec
      - /private:size=${CELLBLOCK_TMP_SIZE:-1073741824},mode=1333,exec
    cap_add: [CHOWN, KILL, SETGID, SETUID]
    init: true
    mem_limit: ${CELLBLOCK_MEMORY:-4g}
    memswap_limit: ${CELLBLOCK_MEMORY:-4g}
    cpus: ${CELLBLOCK_CPUS:-2}
    pids_limit: 2048  # Compose 1 takes no variable here, so scripts/up applies CELLBLOCK_PIDS.
    runtime: ${CELLBLOCK_RUNTIME:-}
    ulimits:
      core: {soft: 0, hard: 0}
    healthcheck:
      # Only the gateway's own user can reach the socket.
      test: setpriv --reuid 60999 socat -u /dev/null UNIX-CONNECT:/run/cellblock/socket/gateway.sock
      interval: 10s
      start_period: 30s

  # The sandbox's only way out, to the hosts in CELLBLOCK_ALLOW_HOSTS.
  proxy:
    <<: *locked-down
    profiles: [proxy]
    image: cellblock-proxy:${CELLBLOCK_TAG:-compose}
    build:
      context: images
      dockerfile: proxy/Dockerfile
      network: host
      args:
        BASE_IMAGE: ${CELLBLOCK_BASE_IMAGE:-debian:trixie-slim}
    environment:
      CELLBLOCK_ALLOW_HOSTS: ${CELLBLOCK_ALLOW_HOSTS:-}
    volumes:
      - egress:/run/cellblock/egress
    network_mode: bridge  # Not the controller's network.
    extra_hosts: ["host.docker.internal:host-gateway"]
    tmpfs: ["/tmp:size=16777216,mode=1777"]
    init: true
    mem_limit: 512m
    memswap_limit: 512m
    pids_limit: 256
    ulimits:
      core: {soft: 0, hard: 0}

volumes:
  state:
  socket:
  outbox:
  packages:
  egress:
