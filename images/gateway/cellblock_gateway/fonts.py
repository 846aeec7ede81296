"""Lets matplotlib draw the world's main scripts, whichever font the code asks for.

matplotlib falls back only on the families in `font.family`, which every style and theme resets. So
the image's build ends two of matplotlib's modules with a call to `extend`, and that reaches scripts
and tests as well as cells.
"""

import dataclasses
import functools
import sys
import unicodedata
from typing import Any

CJK = "Noto Sans CJK SC"
# For a character that the chosen font lacks, in order. DejaVu has Arabic, Hebrew and Cyrillic.
FALLBACKS = (
    *("DejaVu Sans", CJK, "Noto Sans Arabic", "Noto Sans Devanagari"),
    *("Noto Sans Bengali", "Noto Sans Tamil", "Noto Sans Telugu", "Noto Sans Thai", "Symbola"),
)
# A font of the image's, and those of Windows, macOS and other Linuxes that it stands in for.
STAND_INS = {
    CJK: (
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


def extend(module_name: str) -> None:
    font_manager = sys.modules["matplotlib.font_manager"]
    if not hasattr(font_manager, "FontPath"):
        return  # `packages` has put in a matplotlib from before 3.11.
    if module_name == "matplotlib._mathtext":
        _add_cjk_to_formulas(sys.modules[module_name].UnicodeFonts, font_manager)
    else:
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


def _add_cjk_to_formulas(formula_fonts: Any, font_manager: Any) -> None:
    """A label with `$…$` in it is set by mathtext, a character at a time and with no fallback."""
    get_glyph = formula_fonts._get_glyph

    def get_any_glyph(self: Any, font_name: str, font_class: str, symbol: str) -> Any:
        is_wide = len(symbol) == 1 and unicodedata.east_asian_width(symbol) in ("W", "F")
        if is_wide:
            fallback = font_manager.get_font(font_manager.findfont(CJK))
            for font in (self._get_font("default"), fallback):
                if font.get_char_index(ord(symbol)):
                    return font, ord(symbol), False
        return get_glyph(self, font_name, font_class, symbol)

    formula_fonts._get_glyph = get_any_glyph
