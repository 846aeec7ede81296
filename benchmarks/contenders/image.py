"""Builds the image that the peers run."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import certifi
import docker
from docker.errors import BuildError

from cellblock.backends.docker.image import base_image
from cellblock.settings import Settings

HERE = Path(__file__).parent
REQUIREMENTS = HERE.parents[1] / "images/gateway/requirements.txt"
TAG = "cellblock-benchmark-peer"


@functools.cache
def peer_image() -> str:
    with tempfile.TemporaryDirectory() as context:
        shutil.copy(HERE / "Dockerfile", context)
        shutil.copy(REQUIREMENTS, context)
        shutil.copy(os.environ.get("PIP_CERT", certifi.where()), Path(context, "ca.pem"))
        arguments = {
            "BASE_IMAGE": base_image(Settings.load()),
            "PIP_INDEX_URL": os.environ.get("PIP_INDEX_URL"),
        }
        try:
            docker.from_env().images.build(
                path=context, tag=TAG, network_mode="host", forcerm=True, buildargs=arguments
            )
        except BuildError as error:
            log = "".join(entry.get("stream", "") for entry in error.build_log)
            raise RuntimeError(f"The peers' image did not build.\n{log[-2000:]}") from None
    return TAG
