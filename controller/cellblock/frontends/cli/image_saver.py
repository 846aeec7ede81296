"""Saves the images that a command cannot show."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from cellblock.errors import InvalidRequest
from cellblock.models.calls import Image
from cellblock.settings import Settings
from cellblock.storage import private_folder, replace_file


class ImageSaver:
    """Where images are saved. Each is named for its content, so none replaces another."""

    def __init__(self, settings: Settings, folder: str | None) -> None:
        self._settings, self._is_ours = settings, folder is None
        self._folder = settings.home / "images" if folder is None else Path(folder)
        try:
            if folder is not None:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequest(f"Cannot save images in {folder}: {error.strerror}.") from None

    def save(self, image: Image) -> str:
        """Says where the image is, or why it is not."""
        name = f"{hashlib.sha256(image.data).hexdigest()[:12]}.{image.mime.removeprefix('image/')}"
        try:
            if self._is_ours:
                private_folder(self._settings.home)
                self._prune(private_folder(self._folder))
            replace_file(self._folder / name, image.data, 0o644)
        except OSError as error:
            return f"An image could not be saved in {self._folder}: {error.strerror}."
        return f"Image saved as {self._folder / name}"

    def _prune(self, folder: Path) -> None:
        oldest = time.time() - self._settings.artifact_days * 86400
        for path in folder.iterdir():
            with suppress(OSError):
                if path.stat().st_mtime < oldest:
                    path.unlink()
