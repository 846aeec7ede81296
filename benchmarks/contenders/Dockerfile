# The image of every peer: cellblock's base, Python and libraries, installed the ordinary way.
ARG BASE_IMAGE
FROM $BASE_IMAGE
LABEL cellblock.benchmark=peer

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python-is-python3 python3-pip python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The libraries go into the system's Python, the only ones that llm-sandbox's own venv can see.
# The second install adds the dependencies that cellblock's image leaves out.
ARG PIP_INDEX_URL
COPY requirements.txt ca.pem /tmp/build/
RUN export PIP_CERT=/tmp/build/ca.pem PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 \
    && pip install --quiet --ignore-installed --no-deps --require-hashes \
        -r /tmp/build/requirements.txt \
    && pip install --quiet ipykernel jupyter-kernel-gateway \
    && rm -rf /tmp/build

# Builds the font cache, so that no peer pays for it in a session.
RUN python -c "import matplotlib.pyplot"

# llm-sandbox runs pip as each session opens. This spares it the wait for an index.
ENV PIP_NO_INDEX=1

# The venv that llm-sandbox would make, for the sessions whose start is not timed.
RUN python -m venv --system-site-packages /prepared/.sandbox-venv

# AutoGen passes the token in TOKEN and looks for the gateway on this port.
EXPOSE 8888
CMD KG_AUTH_TOKEN="$TOKEN" exec jupyter kernelgateway --ip=0.0.0.0 --port=8888 $GATEWAY_FLAGS
