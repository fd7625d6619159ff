"""The one error that expressions raise, and the wording that its messages share."""

import re

_QUOTED_CHARS = 60
_DASHED = re.compile(r"\b([A-Za-z_]\w*)\.\??([A-Za-z_]\w*(?:-\w+)+)", re.ASCII)


class ExpressionError(Exception):
    """An expression that does not parse or cannot be evaluated. `offset` counts characters of its source."""

    def __init__(self, message: str, offset: int | None = None, *, in_format_1: str | None = None) -> None:
        """Replay compares messages, so one that has been reworded keeps what it said `in_format_1`."""
        super().__init__(message)
        self.offset = offset
        self.in_format_1 = in_format_1

    def at(self, offset: int) -> "ExpressionError":
        """Give the error back, placed at `offset` unless it has a position already."""
        if self.offset is None:
            self.offset = offset
        return self


class LimitError(ExpressionError):
    """A limit was passed. Unlike other errors, `||`, `&&`, `all` and `exists` never absorb it."""


def quoted(text: str) -> str:
    """Short and escaped, as a message may end up in a terminal."""
    return repr(text[:_QUOTED_CHARS]) + ("..." if len(text) > _QUOTED_CHARS else "")


def dash_hint(source: str, offset: int) -> str:
    """Advice if `offset` is in something like `nodes.a-b`, which CEL reads as a subtraction."""
    start, end = max(0, offset - _QUOTED_CHARS), offset + 2 * _QUOTED_CHARS
    if "-" not in source[start:end]:
        return ""
    for found in _DASHED.finditer(source, start, end):
        if found.start() <= offset <= found.end():
            return f'a dash subtracts: if {found[2]} is one name, write {found[1]}["{found[2]}"]'
    return ""


def explained(error: Exception, source: str) -> ExpressionError:
    """What a caller sees of a failure in `source`."""
    if not isinstance(error, ExpressionError):
        return LimitError("the process has too little stack or memory left for this expression")
    if error.offset is not None and (hint := dash_hint(source, error.offset)):
        error.args = (f"{error} ({hint})",)
    return error.with_traceback(None)
