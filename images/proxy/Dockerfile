# The sandbox's only way out, when `allow_hosts` is set. The build context is the images/ folder.
ARG BASE_IMAGE=debian:trixie-slim
FROM $BASE_IMAGE

LABEL cellblock.image=proxy
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-minimal socat squid \
    && rm -rf /var/lib/apt/lists/*

COPY proxy gateway/cellblock_gateway/lists.py /opt/proxy/
RUN chmod -R a+rX /opt/proxy \
    && install -d -m 0777 /run/cellblock/egress \
    && echo "cellblock: %H is not allowed by the allow_hosts setting." \
        > /usr/share/squid/errors/templates/ERR_ACCESS_DENIED
USER proxy
ENTRYPOINT ["python3", "-E", "/opt/proxy/start.py"]
