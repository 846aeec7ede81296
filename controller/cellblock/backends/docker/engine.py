"""The way to the Docker engine. docker-py is slow to import, so it is loaded only when needed."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from cellblock.errors import GatewayError

INSTEAD = (
    "Install and start Docker (https://docs.docker.com/get-docker/), or, to run code with no "
    "sandbox at all, set CELLBLOCK_BACKEND=local."
)


@contextmanager
def engine() -> Iterator[Any]:
    """A low-level client for this thread alone, by DOCKER_HOST or the current Docker context."""
    import docker
    import requests

    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        if "Permission denied" in str(error):
            raise GatewayError(
                "You have no permission to use Docker's socket. Join the docker group "
                "(sudo usermod -aG docker $USER) and log in again, or use rootless Docker."
            ) from None
        if "Too many open files" in str(error):
            raise GatewayError("Cannot reach Docker: Too many open files.") from None
        raise GatewayError(f"Docker is not running, or is not installed. {INSTEAD}") from None
    try:
        with closing(client):
            yield client.api
    except docker.errors.APIError as error:
        raise GatewayError(f"Docker refused: {error.explanation}") from None
    except (docker.errors.DockerException, requests.RequestException) as error:
        raise GatewayError(f"The connection to Docker failed: {error}") from None


def remove_labelled(api: Any, label: str) -> bool:
    from docker.errors import APIError

    containers = api.containers(all=True, filters={"label": label})
    for container in containers:
        try:
            api.remove_container(container["Id"], force=True, v=True)
        except APIError as error:
            if error.status_code not in (404, 409):  # It is gone, or is removing itself.
                raise
    return bool(containers)
