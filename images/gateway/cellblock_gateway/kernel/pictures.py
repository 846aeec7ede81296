"""Adds a PNG to a picture of a kind that not every model takes.

This is done in the kernel, since the host should not decode what comes out of a sandbox.
"""

import base64
import importlib
import io
from contextlib import suppress
from typing import Any

RASTERS = ("image/gif", "image/webp", "image/bmp")


def add_pngs(shell: Any) -> None:
    """To each value and display from now on, but in a notebook run, which stores Jupyter's own."""

    def with_png(message: Any) -> Any:
        data = message["content"].get("data") or {}
        if "image/png" in data or "image/jpeg" in data:
            return message
        if shell.kernel.get_parent().get("metadata", {}).get("cellblock", {}).get("notebook"):
            return message
        with suppress(Exception):  # The controller stores what cannot be drawn, and says so.
            if png := _as_png(data):
                message["content"]["data"] = {**data, "image/png": base64.b64encode(png).decode()}
        return message

    shell.display_pub.register_hook(with_png)
    shell.displayhook.register_hook(with_png)


def _as_png(data: dict[str, Any]) -> bytes | None:
    if svg := data.get("image/svg+xml"):
        resvg = importlib.import_module("resvg_py")  # Only the image has it.
        return bytes(resvg.svg_to_bytes(svg_string=svg, background="white", dpi=96))
    for mime in RASTERS:
        if source := data.get(mime):
            import PIL.Image

            source = base64.b64decode(source) if isinstance(source, str) else source
            png = io.BytesIO()
            PIL.Image.open(io.BytesIO(source)).convert("RGBA").save(png, "png")
            return png.getvalue()
    return None
