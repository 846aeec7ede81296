"""Lets matplotlib draw the world's main scripts, whichever font the code asks for.

matplotlib falls back only on the families in `font.family`, which every style and theme resets. So
the image's build ends `matplotlib/font_manager.py` with a call to `install`, and that reaches
scripts and tests as well as cells.
"""

import dataclasses
import functools
from typing import Any

# For a character that the chosen font lacks, in order. DejaVu has Arabic, Hebrew and Cyrillic.
FALLBACKS = (
    *("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans Arabic", "Noto Sans Devanagari"),
    *("Noto Sans Bengali", "Noto Sans Tamil", "Noto Sans Telugu", "Noto Sans Thai", "Symbola"),
)
# A font of the image's, and those of Windows, macOS and other Linuxes that it stands in for.
STAND_INS = {
    "Noto Sans CJK SC": (
        *("SimHei", "Microsoft YaHei", "DengXian", "PingFang SC", "Heiti SC", "STHeiti"),
        *("Hiragino Sans GB", "Arial Unicode MS", "WenQuanYi Zen Hei", "Noto Sans SC"),
        *("Source Han Sans SC", "Source Han Sans CN"),
    ),
    "Noto Serif CJK SC": ("SimSun", "NSimSun", "KaiTi", "FangSong", "STSong", "Songti SC"),
    "Noto Sans CJK TC": ("Microsoft JhengHei", "PingFang TC", "Heiti TC", "Noto Sans TC"),
    "Noto Sans CJK JP": (
        *("MS Gothic", "Yu Gothic", "Meiryo", "Hiragino Sans", "IPAGothic", "IPAexGothic"),
        *("TakaoPGothic", "Noto Sans JP"),
    ),
    "Noto Sans CJK KR": ("Malgun Gothic", "AppleGothic", "NanumGothic", "Noto Sans KR"),
    "Noto Naskh Arabic": ("Amiri", "Traditional Arabic"),
    "Liberation Sans": ("Arial", "Helvetica"),
    "Liberation Serif": ("Times New Roman",),
    "Liberation Mono": ("Courier New",),
    "DejaVu Sans": ("Tahoma", "Verdana"),
}


def install(font_manager: Any) -> None:
    """`font_manager` is matplotlib's module of that name."""
    if not hasattr(font_manager, "FontPath"):
        return  # `packages` has put in a matplotlib from before 3.11.
    _add_stand_ins(font_manager.fontManager.ttflist)
    _add_fallbacks(font_manager)


def _add_stand_ins(fonts: list[Any]) -> None:
    installed = {font.name for font in fonts}
    fonts += [
        dataclasses.replace(font, name=name)
        for font in fonts
        for name in STAND_INS.get(font.name, ())
        if name not in installed
    ]


def _add_fallbacks(font_manager: Any) -> None:
    manager = font_manager.fontManager
    find_chosen = font_manager.FontManager._find_fonts_by_props

    @functools.cache
    def fallbacks(weight: str | int) -> list[Any]:
        """Not by `findfont`, which is slow, and warns of a font that has no bold."""
        paths = []
        for name in FALLBACKS:
            faces = [
                font
                for font in manager.ttflist
                if font.name == name and font.style == font.stretch == "normal"
            ]
            if faces:
                face = min(faces, key=lambda font: manager.score_weight(weight, font.weight))
                paths.append(font_manager.FontPath(face.fname, face.index))
        return paths

    @functools.wraps(find_chosen)
    def find_with_fallbacks(
        self: Any, prop: Any, fontext: str = "ttf", *args: Any, **kwargs: Any
    ) -> list[Any]:
        chosen: list[Any] = find_chosen(self, prop, fontext, *args, **kwargs)
        if fontext != "ttf":
            return chosen
        weight = font_manager.FontProperties._from_any(prop).get_weight()
        return chosen + [path for path in fallbacks(weight) if path not in chosen]

    font_manager.FontManager._find_fonts_by_props = find_with_fallbacks
