"""HTML in which every plain string is text."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from html import escape

MAX_TEXT = 2_000


class Html(str):
    """Markup that is safe as it is."""


def text(value: object) -> Html:
    """Control characters, such as those that turn the writing direction, are spelled out."""
    if isinstance(value, Html):
        return value
    whole = "" if value is None else str(value)
    shown = "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in whole[:MAX_TEXT]
    )
    return Html(escape(shown) + ("…" if len(whole) > MAX_TEXT else ""))


def join(*parts: object) -> Html:
    return Html("".join(map(text, parts)))


def tag(name: str, *parts: object, css: str = "") -> Html:
    attribute = f' class="{css}"' if css else ""
    return Html(f"<{name}{attribute}>{join(*parts)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), css="wide")


def facts(pairs: dict[str, object]) -> Html:
    return tag("dl", *(join(tag("dt", name), tag("dd", value)) for name, value in pairs.items() if value))


def moment(milliseconds: int) -> Html:
    try:
        return tag("time", f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S}")
    except (ValueError, OverflowError, OSError):
        return text("after the year 9999")


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
