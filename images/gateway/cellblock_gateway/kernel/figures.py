"""Turns a matplotlib figure into the PNG that Jupyter would show, with less work."""

import zlib
from functools import partial
from typing import Any

from IPython.core.formatters import PNGFormatter
from IPython.core.pylabtools import print_figure

INLINE_DEFAULTS = {"fmt": "png", "base64": True, "bbox_inches": "tight"}
# As small as zlib's default for a plot, and nearly twice as quick.
QUICK_PNG = {"compress_type": zlib.Z_RLE}
# Artists from these modules know their extent before they have been drawn.
MEASURABLE = {
    f"matplotlib.{name}"
    for name in (
        *("axes._axes", "axis", "collections", "colorbar", "contour", "figure", "image", "legend"),
        *("lines", "patches", "spines", "text"),
    )
}


class Pictures(PNGFormatter):
    """It steps in only while the inline backend has its default settings."""

    def lookup(self, obj: object) -> Any:
        printer = super().lookup(obj)
        is_inline = isinstance(printer, partial) and printer.func is print_figure
        return as_png if is_inline and printer.keywords == INLINE_DEFAULTS else printer


def show_first(callbacks: list[Any]) -> None:
    """After a cell, pyplot redraws each open figure for a window that is not there. Figures that
    the inline backend has already shown are closed, and so are spared."""
    callbacks.sort(key=lambda callback: getattr(callback, "__name__", "") != "flush_figures")


def as_png(figure: Any) -> Any:
    """To find the tight box, matplotlib would draw the figure twice. Few figures need that."""
    import matplotlib
    from matplotlib.layout_engine import PlaceHolderLayoutEngine

    save = partial(print_figure, figure, base64=True, pil_kwargs=dict(QUICK_PNG))
    engine = figure.get_layout_engine()
    # The placeholder is what `tight_layout()` leaves behind, and it lays nothing out.
    if not (isinstance(engine, PlaceHolderLayoutEngine | None) and _is_measurable(figure)):
        return save()
    box = figure.get_tightbbox().padded(matplotlib.rcParams["savefig.pad_inches"])
    figure._layout_engine = None  # With any engine at all, it would be drawn twice.
    try:
        return save(bbox_inches=box)
    finally:
        figure._layout_engine = engine


def _is_measurable(artist: Any) -> bool:
    module = type(artist).__module__
    holds_others = module in ("matplotlib.figure", "matplotlib.axes._axes")
    return module in MEASURABLE and (
        not holds_others or all(map(_is_measurable, artist.get_children()))
    )
