"""The way to the Docker engine. docker-py is slow to import, so it is loaded only when needed."""

import asyncio
import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from cellblock.errors import GatewayError

T = TypeVar("T")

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


class Output:
    """All that a container prints from now on, even if it then removes itself, log and all.

    This asks the engine itself, since the stream of docker-py's `attach` cannot be closed cleanly.
    """

    def __init__(self, api: Any, container: str) -> None:
        url = f"{api.base_url}/v{api.api_version}/containers/{container}/attach"
        self._response = api.post(url, params={"stream": 1, "stdout": 1, "stderr": 1}, stream=True)

    def read(self) -> bytes:
        """Blocks until the container has ended."""
        frames, parts = io.BytesIO(self._response.content), []
        while header := frames.read(8):  # The stream's number, then the length of what follows.
            parts.append(frames.read(int.from_bytes(header[4:])))
        return b"".join(parts)

    def close(self) -> None:
        """Stop following the container, which goes on running."""
        self._response.close()


async def in_background(work: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, but Ctrl-C need not wait for an image to finish building."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return await asyncio.wrap_future(outcome)
