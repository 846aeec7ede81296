"""Builds the sandbox's image. Its tag is a hash of all that goes into it."""

import hashlib
import io
import logging
import os
import re
import subprocess
import tarfile
from collections import deque
from pathlib import Path
from typing import Any

from cellblock.backends.docker.engine import engine
from cellblock.errors import GatewayError, InvalidSetting
from cellblock.settings import Settings

logger = logging.getLogger(__name__)

OWN_BASE = "cellblock-base:trixie"

_INSTALLED = Path(__file__).parents[2] / "images"
SOURCES = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[4] / "images"


def image_tag(settings: Settings, name: str = "gateway", requirements: str = "") -> str:
    if name == "gateway" and settings.image and not requirements:
        for setting in ("packages", "system_packages"):
            if getattr(settings, setting):
                raise InvalidSetting(
                    f"Bad setting: `{setting}` cannot add to an `image` of your own. "
                    "Install them in it."
                )
        return settings.image
    additions = _additions(settings, name, requirements)
    digest = hashlib.sha256(ascii((settings.base_image, additions)).encode())
    for path, content in _inputs(name).items():
        digest.update(b"%b\0%d\0%b" % (path.encode(), len(content), content))
    return f"cellblock-{name}:{digest.hexdigest()[:16]}"


def ensure_image(settings: Settings, name: str = "gateway", requirements: str = "") -> str:
    """The image from images/NAME, built first if it is missing. This blocks."""
    tag = image_tag(settings, name, requirements)
    with engine() as api:
        if _exists(api, tag):
            return tag
        if tag == settings.image:
            if not _pull(api, tag):
                raise GatewayError(
                    f"The image {tag} (the `image` setting) is not here and cannot be pulled."
                )
            return tag
        logger.info("building %s, which happens once", tag)
        arguments = _additions(settings, name, requirements)
        arguments["BASE_IMAGE"] = base_image(settings)
        arguments["PIP_INDEX_URL"] = os.environ.get("PIP_INDEX_URL", "")
        _build(api, name, tag, arguments)
    return tag


def base_image(settings: Settings) -> str:
    """Where the default base cannot be pulled, one is made from Debian's packages."""
    wanted = settings.base_image
    has_stand_in = wanted in (Settings.model_fields["base_image"].default, OWN_BASE)
    with engine() as api:
        if _exists(api, wanted):
            return wanted
        if has_stand_in and _exists(api, OWN_BASE):
            return OWN_BASE
        if wanted != OWN_BASE and _pull(api, wanted):
            return wanted
    if not has_stand_in:
        raise GatewayError(f"The base image {wanted} is not here and cannot be pulled.")
    logger.info("no registry has %s; making %s from Debian's packages", wanted, OWN_BASE)
    command = ["sh", str(SOURCES / "base" / "make-base"), OWN_BASE]
    made = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if made.returncode:
        raise GatewayError(
            "\n".join(["No base image could be made.", *made.stderr.splitlines()[-5:]])
        )
    return OWN_BASE


def _additions(settings: Settings, name: str, requirements: str) -> dict[str, str]:
    """The build arguments that add packages, which only the gateway's image takes."""
    if name != "gateway":
        return {}
    return {
        "PACKAGES": _packages(settings, requirements),
        "SYSTEM_PACKAGES": ",".join(sorted(settings.system_packages)),
    }


def _packages(settings: Settings, requirements: str) -> str:
    lines = [*sorted(settings.packages), *requirements.splitlines()]
    # The comment makes it several lines, and so keeps the build from splitting it at commas.
    return "\n".join(["# requirements", *lines]) if lines else ""


def _inputs(name: str) -> dict[str, bytes]:
    shared = [SOURCES / "pip-install", SOURCES / "certificates/README.md"]
    shared.append(SOURCES / "gateway/cellblock_gateway/lists.py")
    paths = [*shared, *sorted((SOURCES / name).rglob("*"))]
    return {
        str(path.relative_to(SOURCES)): path.read_bytes()
        for path in paths
        if "__pycache__" not in path.parts and path.is_file()
    }


def _exists(api: Any, image: str) -> bool:
    from docker.errors import ImageNotFound

    try:
        api.inspect_image(image)
    except ImageNotFound:
        return False
    return True


def _pull(api: Any, image: str) -> bool:
    from docker.errors import APIError

    logger.info("pulling %s", image)
    try:
        api.pull(image)
    except APIError:
        return False
    return _exists(api, image)


def _build(api: Any, name: str, tag: str, arguments: dict[str, str]) -> None:
    files = _inputs(name)
    if bundle := os.environ.get("PIP_CERT") or os.environ.get("REQUESTS_CA_BUNDLE"):
        files["certificates/host.crt"] = Path(bundle).read_bytes()
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)
    log: deque[str] = deque(maxlen=15)
    for event in api.build(
        fileobj=context,
        custom_context=True,
        dockerfile=f"{name}/Dockerfile",
        tag=tag,
        buildargs=arguments,
        network_mode="host",  # A mirror that the host reaches may be out of a bridge's reach.
        forcerm=True,
        rm=True,
        decode=True,
    ):
        line = re.sub(r"\x1b\[[\d;]*m|[\x00-\x09\x0b-\x1f]", "", event.get("stream", "")).strip()
        if line.startswith("Step "):
            logger.info("%s", line[:78])
        elif line:
            log.append(line)
        if "error" in event:
            raise GatewayError("\n".join([f"The image could not be built: {event['error']}", *log]))
