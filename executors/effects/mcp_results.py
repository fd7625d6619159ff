"""The output of a step, from the result of an MCP tool."""

import re
from contextlib import suppress

from mcp.types import CallToolResult, TextContent

from cellmesh.dsl.values import Json, NotJson, decode, double

_DECIMAL = r"-?\d+(\.\d+)?(E[+-]\d+)?"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?"
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_QUOTED = re.compile(f'"({_DECIMAL}|{_DATE}|({_DATE}T)?{_TIME}|{_UUID})"', re.ASCII)
"""The Python SDK sends these types as JSON in a text block, just as it sends a `str` that has the quotes.

Only the form tells the two apart, so any other text in quotes is left as it is.
"""


def output_of(result: CallToolResult) -> Json:
    if result.structured_content is not None:
        return result.structured_content
    texts = [block.text for block in result.content if isinstance(block, TextContent)]
    if len(texts) < len(result.content):
        return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    if not texts:
        return None
    text = "\n".join(texts)
    if (value := _parsed(text)) is not None:
        return value
    # The Python SDK sends a block for each item of a list.
    items = [_parsed(each) for each in texts] if len(texts) > 1 else [None]
    return text if None in items else items


def _parsed(text: str) -> Json:
    """None for plain text. That includes `12` and `true`, which may as well be a postcode and a word."""
    if quoted := _QUOTED.fullmatch(text):
        return quoted[1]
    if text.lstrip().startswith(("{", "[")):
        with suppress(NotJson):
            return decode(text, double)
    return None
