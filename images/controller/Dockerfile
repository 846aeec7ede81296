# The controller, for compose. The build context is the top of the repository.
ARG BASE_IMAGE=debian:trixie-slim
FROM $BASE_IMAGE

LABEL cellblock.image=controller
ENTRYPOINT ["as-owner", "cellblock.frontends.appliance"]
CMD ["serve", "--host", "0.0.0.0"]
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore LANG=C.UTF-8 HOME=/nonexistent \
    CELLBLOCK_HOME=/var/lib/cellblock CELLBLOCK_WORKSPACE=/workspace \
    CELLBLOCK_GATEWAY_URL=unix:///run/cellblock/socket/gateway.sock

ARG PIP_INDEX_URL
COPY images/pip-install images/controller/requirements.txt images/certificates/ \
    /opt/cellblock/certificates/
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git python3 python3-pip \
    && rm -rf /var/lib/apt/lists/* \
    && cd /opt/cellblock/certificates \
    && sh pip-install --require-hashes --no-deps --ignore-installed -r requirements.txt \
    && rm -r /opt/cellblock

COPY images/controller/bin /usr/local/bin
# Installed by hand, since pip would fetch a build backend that no hash pins.
COPY pyproject.toml controller/cellblock /usr/lib/python3/dist-packages/cellblock/
RUN cd /usr/lib/python3/dist-packages && mkdir cellblock.dist-info \
    && sed -n 's/^version = "\(.*\)"/Name: cellblock\nVersion: \1/p' cellblock/pyproject.toml \
        >cellblock.dist-info/METADATA \
    && install -d -m 0777 /run/cellblock/socket \
    && chmod -R a+rX /usr/local/bin cellblock && python3 -m compileall -q cellblock
