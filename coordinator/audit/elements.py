"""The HTML elements of the report. MarkupSafe escapes every part that is not `Markup` already."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files

from markupsafe import Markup

MAX_TEXT = 2_000

_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Audit report: {verdict}</title><style>{style}</style></head>
<body>{body}<footer>
<p>Mesh <code>{mesh}</code>. SHA-256 of the file that was checked: <code>{sha}</code></p>
<p>This page is not signed. To be sure of it, run <code>cellmesh {command}</code> yourself.</p>
</footer></body></html>
""")


def whole_page(verdict: str, body: Iterable[Markup], mesh: str, file_hash: bytes, command: str) -> str:
    style = Markup(files("cellmesh.coordinator.audit").joinpath("page.css").read_text(encoding="utf-8"))
    return _PAGE.format(
        verdict=verdict, style=style, body=join(*body), mesh=join(mesh), sha=file_hash.hex(), command=command
    )


def join(*parts: object) -> Markup:
    return Markup().join(part if isinstance(part, Markup) else _legible(part) for part in parts)


def tag(name: str, *parts: object, css: str = "") -> Markup:
    element = Markup('<{0} class="{2}">{1}</{0}>' if css else "<{0}>{1}</{0}>")
    return element.format(name, join(*parts), css)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """On a narrow screen each row becomes a block, whose cells show their `data-label`."""

    def cells(row: Sequence[object]) -> Iterable[Markup]:
        element = Markup('<td data-label="{}">{}</td>')
        return (element.format(join(title), join(cell)) for title, cell in zip(header, row, strict=True))

    head = tag("thead", tag("tr", *(tag("th", title) for title in header)))
    body = tag("tbody", *(tag("tr", *cells(row)) for row in rows))
    return tag("div", tag("table", head, body), css="wide")


def labelled(pairs: Mapping[str, object]) -> Markup:
    """Those that have a value."""
    return tag("dl", *(join(tag("dt", name), tag("dd", value)) for name, value in pairs.items() if value))


def small(*lines: object) -> Markup:
    return join(*(tag("small", line) for line in lines if line))


def moment(milliseconds: int) -> str:
    try:
        return tag("time", f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M:%S}")
    except (ValueError, OverflowError, OSError):
        return "after the year 9999"


def left_out(shown: int, total: int) -> Iterator[Markup]:
    if total > shown:
        yield tag("p", tag("small", f"These are the first {shown:,} of {total:,}. All were checked."))


def _legible(value: object) -> str:
    """Cut to length, with control characters spelled out, such as those that turn the writing direction."""
    whole = "" if value is None else str(value)
    shown = (char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in whole[:MAX_TEXT])
    return "".join(shown) + ("…" if len(whole) > MAX_TEXT else "")
