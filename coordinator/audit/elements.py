"""The HTML elements of the report. MarkupSafe escapes every part that is not `Markup` already."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

MAX_TEXT = 2_000


def join(*parts: object) -> Markup:
    return Markup().join(part if isinstance(part, Markup) else _legible(part) for part in parts)


def tag(name: str, *parts: object, css: str = "") -> Markup:
    element = Markup('<{0} class="{2}">{1}</{0}>' if css else "<{0}>{1}</{0}>")
    return element.format(name, join(*parts), css)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), css="wide")


def _legible(value: object) -> str:
    """Cut to length, with control characters spelled out, such as those that turn the writing direction."""
    whole = "" if value is None else str(value)
    shown = (char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in whole[:MAX_TEXT])
    return "".join(shown) + ("…" if len(whole) > MAX_TEXT else "")
