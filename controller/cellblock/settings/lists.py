"""How a list is written in a variable.

Under compose the gateway and the proxy read variables themselves, so the images have a copy of this
file, `cellblock_gateway/lists.py`. A test holds the two equal.
"""

import json
import re

_JSON_LIST = re.compile(r'\s*\[\s*["\]]')
# Not the comma of a version range (`a>=1,<2`), of extras (`a[x,y]`) or of a glob (`*.{a,b}`).
_SEPARATOR = re.compile(r",(?!\s*(?:[<>=~]=|[<>]|!=))(?![^\[]*\])(?![^{]*\})")


def split_list(text: str) -> list[str]:
    """The items of `a,b`, or of a JSON list. Raises `ValueError` for broken JSON."""
    if _JSON_LIST.match(text):
        return list(json.loads(text))
    return [item.strip() for item in _SEPARATOR.split(text) if item.strip()]
