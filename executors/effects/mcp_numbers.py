"""The SDK reads a number as the nearest double, and has no hook for that. So we respell it beforehand."""

import codecs
import re
from contextlib import suppress
from typing import Any

from cellmesh.dsl.values import DOUBLE_DIGITS, double

ENCODING = "cellmesh_json_lines"
"""UTF-8, by way of `Lines`. The SDK shows a process's output to nothing but a codec."""

_LONG = rb"[0-9][0-9.eE+-]{%d,}+" % (DOUBLE_DIGITS - 1)
_TOKEN = re.compile(rb'(?<![^\r\n])id:[^\r\n]*+|"(?:[^"\\\r\n]++|\\.)*+"?|(%b)' % _LONG)
"""The id of a server-sent event or a string, which are passed over, or else a long number."""


class Lines:
    """Holds back a line until it is whole. Neither a string nor a number of JSON goes past a line's end."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes, final: bool = False) -> bytes:
        self.pending += data
        rest = 0 if final else len(data) - 1 - max(data.rfind(b"\n"), data.rfind(b"\r"))
        if rest == len(data) and not final:
            return b""
        whole = bytes(self.pending[: len(self.pending) - rest])
        del self.pending[: len(whole)]
        return _TOKEN.sub(_respelt, whole)


def _respelt(token: re.Match[bytes]) -> bytes:
    if token[1] and not token[1].isdigit():
        with suppress(ValueError):  # The SDK says what is wrong with it.
            return repr(double(token[1].decode())).encode()
    return token[0]


class _Decoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._lines = Lines()

    def decode(self, input: Any, final: bool = False) -> str:
        return self._lines.feed(input, final).decode(errors=self.errors)


_UTF_8 = codecs.lookup("utf-8")
codecs.register({ENCODING: codecs.CodecInfo(_UTF_8.encode, _UTF_8.decode, incrementaldecoder=_Decoder)}.get)
