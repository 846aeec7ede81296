"""What the sandbox's image holds."""

from typing import Annotated

from cellblock.settings.values import DebianPackage, Group, Listed, Module, Package


class ImageSettings(Group):
    """What the image is built from, or which one to run, and what its kernels preload."""

    base_image: str = "debian:trixie-slim"
    image: str | None = None
    packages: Annotated[list[Package], Listed] = []
    system_packages: Annotated[list[DebianPackage], Listed] = []
    preload: Annotated[list[Module], Listed] = ["numpy", "pandas", "matplotlib.pyplot"]
