"""Text to tokens, and quoted tokens to their values."""

import re
from typing import TypeAlias

from cellmesh.dsl.expr.errors import ExpressionError, LimitError, quoted
from cellmesh.dsl.expr.limits import MAX_LENGTH

Token: TypeAlias = tuple[str, str, int]
"""Kind, text, offset. The kind of a sign is its text."""

_TOKEN = re.compile(
    r"""(?:[ \t\r\n\f]+|//[^\n]*)*+(?:
      (?P<text>(?:[bB]?[rR]|[rR][bB])(?:'{3}.*?'{3}|"{3}.*?"{3}|'[^'\r\n]*'|"[^"\r\n]*")
        |[bB]?(?:'{3}(?:\\.|(?!'{3})[^\\])*+'{3}|"{3}(?:\\.|(?!"{3})[^\\])*+"{3}
                |'(?:\\.|[^\\'\r\n])*+'|"(?:\\.|[^\\"\r\n])*+"))
     |(?P<name>[A-Za-z_]\w*)
     |(?P<double>\d*+\.\d+(?:[eE][+-]?\d+)?|\d++[eE][+-]?\d+)
     |(?P<int>(?:0[xX][0-9a-fA-F]+|\d+)[uU]?)
     |(?P<sign>[=!<>]=|&&|\|\||[-+*/%!<>?:.,()\[\]{}])
     |(?P<field>`[\w./\ -]+`)
     |(?P<end>\Z)
     |(?P<stray>.))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPE = re.compile(r"\\([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)", re.DOTALL)
_SIMPLE = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))
_SURROGATE = re.compile("[\ud800-\udfff]")
_ADVICE = {
    "=": "compare with ==",
    "&": "write && for 'and'",
    "|": "write || for 'or'",
    "'": "the string is not closed",
    '"': "the string is not closed",
    "$": "${{ }} goes around a whole expression, never inside one",
}


def tokenize(source: str, start: int, embedded: bool) -> list[Token]:
    """Tokens from `start` to an `end` token: the end of the text or, if `embedded`, the closing `}}`."""
    tokens: list[Token] = []
    braces = 0
    for found in _TOKEN.finditer(source, start):
        kind = found.lastgroup or ""
        text, offset = found[kind], found.start(kind)
        if offset - start > MAX_LENGTH:
            raise LimitError(f"the expression is longer than {MAX_LENGTH:,} characters; split it up", start)
        if kind == "sign":
            if embedded and not braces and source.startswith("}}", offset):
                tokens.append(("end", "}}", offset))
                return tokens
            braces += (text == "{") - (text == "}")
            kind = text
        elif kind == "stray":
            advice = _ADVICE.get(text, "outside quotes it is no part of an expression")
            raise ExpressionError(f"unexpected {quoted(text)}: {advice}", offset)
        tokens.append((kind, text, offset))
    if embedded:
        raise ExpressionError(
            "this ${{ is not closed by }}; for the text itself write ${{ '${{' }}", start - 3
        )
    return tokens


def unquote(text: str, offset: int) -> str | bytes:
    if not text.isascii() and _SURROGATE.search(text):
        raise ExpressionError("the string holds a lone surrogate, which is not text", offset)
    body = text.lstrip("bBrR")
    prefix = text[: len(text) - len(body)].lower()
    body = body[3:-3] if body.startswith(body[0] * 3) else body[1:-1]
    binary = "b" in prefix
    if binary:
        # One character for each byte, so that an escape may stand for any byte.
        body = body.encode().decode("latin-1")
    if "r" not in prefix and "\\" in body:
        body = _ESCAPE.sub(lambda found: _unescape(found[1], binary, offset), body)
    return body.encode("latin-1") if binary else body


def _unescape(escape: str, binary: bool, offset: int) -> str:
    if escape in _SIMPLE:
        return _SIMPLE[escape]
    if len(escape) > 1 and not (binary and escape[0] in "uU"):
        code = int(escape, 8) if escape[0].isdigit() else int(escape[1:], 16)
        if code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
    raise ExpressionError(
        f"a backslash before {quoted(escape)} is not a valid escape; double it, or use a raw string: r'...'",
        offset,
    )
