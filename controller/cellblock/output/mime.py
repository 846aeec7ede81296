"""Sorts a display's bundle of MIME types into text, images, and what can only be stored."""

import base64
import re
from typing import Any, NamedTuple

from pydantic_core import to_json

STATUS_EVENT = "application/x-xcsh-status"
IMAGES = ("image/png", "image/jpeg")

# Converting HTML takes about a second for each 100,000 tags, during which nothing else is served.
MAX_HTML_TAGS = 20_000

_UNDERSTOOD = (
    *("text/plain", "text/markdown", "text/html", "text/latex", "application/json", STATUS_EVENT),
    # These hold nothing that the plain text beside them does not.
    *("application/vnd.jupyter.widget-view+json", "application/vnd.dataresource+json"),
)
_MIME = r"[\w.+-]{1,50}/[\w.+-]{1,100}"
_BASE64 = ("image/", "audio/", "video/", "application/pdf")
_ONLY_A_NAME = re.compile(r"<[\w.<>]+( object)?( at 0x[0-9a-f]+)?>|[\w.]+\(\.\.\.\)")
_EMBEDDED = re.compile(rf"data:({_MIME});base64,((?:[A-Za-z0-9+/=]++\r?\n?)++)")
_SCRIPT = re.compile(r"<script\b.*?(?:</script>|\Z)", re.DOTALL | re.IGNORECASE)
_MORE_THAN_TEXT = re.compile(
    r"<(?:script|iframe|svg|canvas|audio|video|object|embed)\b|data:(?!image/(?:png|jpeg);)"
    rf"{_MIME};base64,",
    re.IGNORECASE,
)


class Unshown(NamedTuple):
    """A part of a display that is neither text nor an image, as a file would hold it."""

    mime: str
    data: bytes


def display_text(data: dict[str, Any]) -> str:
    """Markdown, else plain text that says more than the object's name, else HTML as Markdown."""
    if STATUS_EVENT in data:
        return ""
    mime, markup = _markup(data)
    if markup:
        markup = _EMBEDDED.sub(r"data:\1", markup)
        return _as_markdown(markup) if mime == "text/html" else markup
    plain = _text(data, "text/plain")
    if plain and not is_only_a_name(plain):
        return plain
    return _text(data, "text/latex") or plain


def encoded_images(data: dict[str, Any]) -> list[tuple[str, str]]:
    """The type and base64 of the display's image, or else of those inside its markup."""
    for mime in IMAGES:
        if isinstance(data.get(mime), str):
            return [(mime, data[mime])]
    return [found for found in _EMBEDDED.findall(_markup(data)[1]) if found[0] in IMAGES]


def unshown(data: dict[str, Any]) -> Unshown | None:
    """What would be lost if a display were only its text and images, as for a plotly chart.

    Raises ValueError on bad base64.
    """
    if any(isinstance(data.get(mime), str) for mime in IMAGES):
        return None
    others = [mime for mime in data if mime not in _UNDERSTOOD]
    if not others:
        mime, markup = _markup(data)
        return Unshown(mime, markup.encode()) if _MORE_THAN_TEXT.search(markup) else None
    mime = next((each for each in others if each.startswith(_BASE64)), others[0])
    content = _as_file(mime, data[mime])
    if not re.fullmatch(_MIME, mime, re.ASCII):
        mime = "application/octet-stream"
    return Unshown(mime, content)


def is_only_a_name(text: str) -> bool:
    """Whether it is like `<IPython.core.display.HTML object>` or `alt.Chart(...)`."""
    return len(text) < 300 and bool(_ONLY_A_NAME.fullmatch(text))


def _markup(data: dict[str, Any]) -> tuple[str, str]:
    """The type and source of the Markdown or HTML that gives a display its text, if any does."""
    if markdown := _text(data, "text/markdown"):
        return "text/markdown", markdown
    plain = _text(data, "text/plain")
    says_enough = plain and not is_only_a_name(plain)
    return "text/html", "" if says_enough else _text(data, "text/html")


def _text(data: dict[str, Any], mime: str) -> str:
    value = data.get(mime)
    if isinstance(value, list):  # A notebook file stores text as a list of lines.
        return "".join(map(str, value))
    return value if isinstance(value, str) else ""


def _as_file(mime: str, value: Any) -> bytes:
    if not isinstance(value, str):
        return to_json(value)
    if mime.startswith(_BASE64) and not mime.endswith("+xml"):
        return base64.b64decode(value)
    return value.encode()


def _as_markdown(html: str) -> str:
    html = _SCRIPT.sub("", html)
    if html.count("<") > MAX_HTML_TAGS:
        return html
    from markdownify import markdownify

    try:
        return markdownify(
            html, heading_style="ATX", escape_asterisks=False, escape_underscores=False
        ).strip()
    except RecursionError:
        return html
