# The sandbox. The build context is the images/ folder.
ARG BASE_IMAGE=debian:trixie-slim
FROM $BASE_IMAGE

LABEL cellblock.image=gateway
ENTRYPOINT ["python3", "-I", "-X", "utf8", "-m", "cellblock_gateway"]
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_CACHE_DIR=1 \
    PIP_ROOT_USER_ACTION=ignore LANG=C.UTF-8

# The slow steps come first, so that a change to anything below them rebuilds in seconds.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        python3 python3-pip python3-venv python-is-python3 socat \
        bc bzip2 curl file git jq make patch poppler-utils procps ripgrep sqlite3 tree unzip \
        wget xxd xz-utils zip \
        ca-certificates locales-all media-types tzdata tzdata-legacy \
        fontconfig fonts-dejavu-core fonts-liberation fonts-noto-cjk fonts-noto-core \
        fonts-symbola fonts-wqy-microhei \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

# For a company mirror. A build argument reaches pip as a variable, and stays out of the sandbox's
# environment; the certificates in certificates/ are trusted during the build alone.
ARG PIP_INDEX_URL
COPY certificates/* /opt/cellblock/certificates/
COPY pip-install gateway/requirements.txt /opt/cellblock/
RUN sh /opt/cellblock/pip-install --require-hashes --no-deps --ignore-installed --no-compile \
        -r /opt/cellblock/requirements.txt \
    && python3 -m compileall -qq -j 0 -x /tests/ /usr/local/lib

# The `system_packages` and `packages` settings. Debian's come first, since pip may need a compiler.
COPY gateway/packages.py gateway/cellblock_gateway/lists.py /opt/cellblock/
ARG SYSTEM_PACKAGES
RUN python3 -B /opt/cellblock/packages.py SYSTEM_PACKAGES
ARG PACKAGES
RUN python3 -B /opt/cellblock/packages.py PACKAGES \
    && MPLCONFIGDIR=/opt/cellblock/matplotlib python3 -c "import matplotlib.pyplot"

# fonts.py says why two of matplotlib's files get a line more.
# /run/cellblock is what keeps code away from the gateway's socket.
# Code cannot list /private or /outbox, so it cannot find another session's folder there.
COPY gateway/cellblock_gateway /opt/cellblock/python/cellblock_gateway
RUN chmod -R a+rX /opt/cellblock \
    && python3 -m compileall -q /opt/cellblock/python \
    && cd "$(python3 -c 'import site; print(site.getsitepackages()[0])')" \
    && echo /opt/cellblock/python > cellblock.pth \
    && echo 'import cellblock_gateway.fonts; cellblock_gateway.fonts.extend(__name__)' \
        | tee -a matplotlib/font_manager.py >> matplotlib/_mathtext.py \
    && python3 -m compileall -q matplotlib/font_manager.py matplotlib/_mathtext.py \
    && install -d -m 0700 -o 60999 /run/cellblock /run/cellblock/jobs \
    && install -d -m 0777 /run/cellblock/socket /run/cellblock/egress /packages \
    && install -d -m 1333 /private && install -d -m 1773 -o 60999 -g 60999 /outbox \
    && groupadd --gid 1000 user \
    && useradd --uid 1000 --gid 1000 --home-dir /home/user --shell /bin/bash user \
    && install -d -m 0777 -o user -g user /workspace /home/user
