"""What the default image holds: packages, programs and fonts."""

import ast
import re
from pathlib import Path

import pytest

from cellblock.backends import contents
from cellblock.backends.docker.engine import engine

MANUAL = (Path(__file__).parents[2] / "docs/image.md").read_text()
LABELS = "大阪 简体 ひらがな 부산 القاهرة ٹھیک ہے שלום दिल्ली ঢাকা தமிழ் తెలుగు กรุงเทพ 😀"
DRAW = f"""
import io, matplotlib.pyplot as plt
figure, axes = plt.subplots()
axes.set_xlabel({LABELS!r}); axes.set_title({LABELS!r}, weight="bold")
axes.set_ylabel("面积 넓이 $m^2_{{总}}$")
for kind in ("png", "pdf", "svg"):
    figure.savefig(io.BytesIO(), format=kind)
plt.close()
"""


def named_in_the_manual(start, end):
    return re.findall(r"`([\w-]+)`", MANUAL[MANUAL.index(start) : MANUAL.index(end)])


def test_the_image_is_under_two_gigabytes(image):
    with engine() as api:
        assert api.inspect_image(image)["Size"] < 2 * 10**9


def test_every_package_and_program_that_is_promised_is_there(box):
    packages = named_in_the_manual("| For |", "Beside Debian's")
    programs = named_in_the_manual("Beside Debian's", "## Adding")
    assert {*contents.PACKAGES} <= {*packages} and {*contents.PROGRAMS} <= {*programs}
    result = box.run(f"""
import importlib.metadata, shutil
[importlib.metadata.version(name) for name in {packages}]
[name for name in {programs} if not shutil.which(name)]
""")
    assert result.value == "[]", result.text


@pytest.mark.slow
def test_every_package_can_be_imported_and_a_virtualenv_can_be_made(box):
    modules = "duckdb, sqlalchemy, scipy.stats, statsmodels.api, sklearn.ensemble, sympy, networkx"
    modules += ", plotly.express, cv2, xlrd, xlsxwriter, pptx, pypdf, fpdf, bs4, html5lib, markdown"
    modules += ", yaml, chardet, requests, nltk, pytz, tqdm, resvg_py"
    result = box.bash(f"python -c 'import {modules}'", timeout=200)
    assert (result.ok, result.stderr) == (True, "")
    result = box.bash("python -m venv $TMPDIR/venv && $TMPDIR/venv/bin/pip -V", timeout=200)
    assert "/venv/lib/" in result.stdout, result.text


@pytest.mark.parametrize(
    "habit",
    [
        "",
        "import seaborn; seaborn.set_theme()",
        "import matplotlib; matplotlib.rcParams['font.sans-serif'] = ['SimHei']",
        "import matplotlib; matplotlib.rc('font', family=['Times New Roman', 'Malgun Gothic'])",
    ],
)
def test_labels_in_other_scripts_are_drawn_without_a_warning(box, habit):
    result = box.run(habit + DRAW, timeout=120)
    assert (result.ok, result.stderr) == (True, "")


def test_a_script_has_the_fonts_too_and_still_warns_of_what_none_has(box):
    box.files.put("labels.py", DRAW.replace("😀", "\U0010fffd"))
    warnings = box.bash("python labels.py", timeout=120).text
    assert set(re.findall(r"Glyph (\d+)", warnings)) == {str(0x10FFFD)}


@pytest.mark.parametrize("family", ["DejaVu Sans", "Arial", "SimHei"])
def test_arabic_is_joined_and_runs_from_right_to_left(box, family):
    result = box.run(f"""
from matplotlib import font_manager, ft2font
wanted = font_manager.FontProperties(family=[{family!r}])
font = font_manager.get_font(font_manager.fontManager._find_fonts_by_props(wanted))
laid_out = sorted(font._layout("مصر", ft2font.LoadFlags.DEFAULT), key=lambda glyph: glyph.x)
[glyph.ft_object.get_glyph_name(glyph.glyph_index) for glyph in laid_out]
""")
    final_reh, medial_sad, initial_meem = "uniFEAE", "uniFEBC", "uniFEE3"
    assert ast.literal_eval(result.value) == [final_reh, medial_sad, initial_meem]
