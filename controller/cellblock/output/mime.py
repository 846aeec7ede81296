"""Chooses the text of a rich output."""

import re
from typing import Any

STATUS_EVENT = "application/x-xcsh-status"

# Converting HTML takes about a second for each 100,000 tags, during which nothing else is served.
MAX_HTML_TAGS = 20_000

_ONLY_A_NAME = re.compile(r"<[\w.<>]+( object)?( at 0x[0-9a-f]+)?>")


def display_text(data: dict[str, Any]) -> str:
    """Markdown, else plain text that says more than the object's name, else HTML as Markdown."""
    if STATUS_EVENT in data:
        return ""
    if markdown := _text(data, "text/markdown"):
        return markdown
    plain = _text(data, "text/plain")
    if plain and not is_only_a_name(plain):
        return plain
    if html := _text(data, "text/html"):
        return _as_markdown(html)
    return _text(data, "text/latex") or plain


def is_only_a_name(text: str) -> bool:
    return len(text) < 300 and bool(_ONLY_A_NAME.fullmatch(text))


def _text(data: dict[str, Any], mime: str) -> str:
    value = data.get(mime)
    if isinstance(value, list):  # A notebook file stores text as a list of lines.
        return "".join(map(str, value))
    return value if isinstance(value, str) else ""


def _as_markdown(html: str) -> str:
    if html.count("<") > MAX_HTML_TAGS:
        return html
    from markdownify import markdownify

    try:
        return markdownify(
            html, heading_style="ATX", escape_asterisks=False, escape_underscores=False
        ).strip()
    except RecursionError:
        return html
