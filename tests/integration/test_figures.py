"""A figure comes back with the very pixels that Jupyter's inline backend would give."""

import io

import PIL.Image
import pytest

SET_UP = """
import matplotlib.pyplot as plt, numpy as np, pandas as pd
from IPython.core.pylabtools import print_figure
from IPython.display import Image
x = np.linspace(0, 7, 50); grid = np.outer(np.sin(x), x)"""
FIGURES = {
    "line": "plt.plot(x)",
    "labels": "plt.plot(x * 1e9); plt.title('a\\nb'); plt.ylabel('$x^2$'); plt.xlabel('c\\nd\\ne')",
    "legend outside": "plt.plot(x, label='x'); plt.legend(loc='upper left', bbox_to_anchor=(1, 1))",
    "best legend": "plt.hist(x, label='x'); plt.legend(); plt.grid()",
    "rotated": "pd.Series([1, 2], ['a long name', 'b']).plot.bar()",
    "dates": "pd.Series(x, pd.date_range('2020', periods=50)).plot()",
    "log": "plt.loglog(x[1:], x[1:] ** 9)",
    "image": "plt.colorbar(plt.imshow(grid), label='z')",
    "contours": "plt.clabel(plt.contour(grid))",
    "scatter": "plt.scatter(x, x, s=x * 99, c=x, clip_on=False); plt.colorbar()",
    "pie": "plt.pie([1, 2, 3], labels=['a', 'b', 'a long name'], autopct='%d', shadow=True)",
    "boxes": "plt.boxplot(grid[:, :3]); plt.violinplot(grid[:, 3:5])",
    "arrow": "plt.plot(x); plt.annotate('far', (9, 1), (70, 9), arrowprops={'arrowstyle': '->'})",
    "boxed text": "plt.plot(x); plt.figtext(1, 1, 'note', bbox={'boxstyle': 'round'})",
    "wrapped": "plt.plot(x); plt.title('many words ' * 30, wrap=True)",
    "twins": "plt.plot(x); plt.twinx().plot(-x); plt.twiny().plot(x, x); plt.title('t')",
    "shared": "f, a = plt.subplots(2, 2, sharex=True); a[0, 0].plot(x); f.suptitle('s')",
    "tight": "f, a = plt.subplots(1, 2); a[1].plot(x); a[1].set_ylabel('y'); plt.tight_layout()",
    "constrained": "f, a = plt.subplots(2, layout='constrained'); a[1].set_title('t')",
    "inset": "plt.gca().inset_axes([0.8, 0.8, 0.4, 0.4]).plot(x)",
    "equal": "plt.plot(x, x / 9); plt.gca().set_aspect('equal'); plt.title('t')",
    "transparent": "plt.figure(facecolor='none', dpi=72); plt.plot(x); plt.axis('off')",
    "table": "plt.table([['a', 'b']] * 9, loc='bottom')",
    "polar": "plt.polar(x, x)",
    "3d": "plt.figure().add_subplot(projection='3d').plot(x, x, x)",
}


def pixels(image):
    picture = PIL.Image.open(io.BytesIO(image.data))
    return picture.size, picture.mode, hash(picture.tobytes())


@pytest.mark.parametrize("drawing", FIGURES.values(), ids=FIGURES)
def test_a_figure_has_the_pixels_that_ipython_gives_it(box, drawing):
    stock = f"{drawing}\npng = print_figure(plt.gcf()); plt.close(); Image(png)"
    ours, theirs = box.run([SET_UP, drawing, stock]).raise_for_status().images
    assert pixels(ours) == pixels(theirs)


def test_a_plain_figure_is_drawn_once(box):
    watch = "draws = []; plt.gcf().canvas.mpl_connect('draw_event', draws.append)"
    drawing = f"plt.plot(x); plt.tight_layout(); {watch}"
    assert box.run([SET_UP, drawing, "len(draws)"]).value == "1"


@pytest.mark.parametrize(
    ("setting", "size"),
    [("print_figure_kwargs = {'bbox_inches': None}", 640), ("figure_format = 'retina'", 1000)],
)
def test_the_inline_backend_s_settings_are_obeyed(box, setting, size):
    cells = [SET_UP, "%matplotlib inline", f"%config InlineBackend.{setting}", "plt.plot(x)"]
    [image] = box.run(cells).raise_for_status().images
    assert pixels(image)[0][0] >= size
