"""Sending what a skill prints and logs to its own attempt, however many run side by side.

It changes the whole process, so only a worker does it.
"""

import codecs
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from cellmesh.executors.functions.marks import current
from cellmesh.executors.ports import Output

PIECE = 64 * 1024
"""A longer write is sent in pieces."""
LEVELS = (
    (logging.CRITICAL, "critical"),
    (logging.ERROR, "error"),
    (logging.WARNING, "warning"),
    (logging.INFO, "info"),
)

_formatter = logging.Formatter("%(name)s: %(message)s")
_call_handlers = logging.Logger.callHandlers


class _Thread(threading.local):
    in_handlers = False
    """A record that a handler writes to standard error has been sent already."""


_thread = _Thread()


@contextmanager
def capturing(echo: bool) -> Iterator[None]:
    """With `echo`, a skill's output also goes where it would have gone. All other output always does.

    A handler on the root logger would turn `basicConfig` and Python's default handler off, and would miss
    loggers that do not propagate. So records are taken on their way to the handlers.
    """
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = _Stream(sys.stdout, "stdout", echo), _Stream(sys.stderr, "stderr", echo)
    logging.Logger.callHandlers = _capture_record  # type: ignore[method-assign, assignment]
    logging.getLogger().setLevel(logging.INFO)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
        logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign]


def _send(source: str, text: str) -> bool:
    """False outside a skill."""
    if (attempt := current.get(None)) is None:
        return False
    if not _thread.in_handlers:
        send = attempt[0]().send
        if not text.isascii():
            text = text.encode(errors="backslashreplace").decode()
        for start in range(0, len(text), PIECE):
            send(Output(source, text[start : start + PIECE]))
    return True


def _capture_record(logger: logging.Logger, record: logging.LogRecord) -> None:
    if current.get(None) is None or _thread.in_handlers:
        _call_handlers(logger, record)
        return
    try:
        text = _formatter.format(record)
    except Exception as error:  # Such as arguments that do not fit the message. Logging never fails a skill.
        text = f"{record.name}: a record from line {record.lineno} cannot be formatted: {error}"
    _send(next((name for level, name in LEVELS if record.levelno >= level), "debug"), text + "\n")
    _thread.in_handlers = True
    try:
        _call_handlers(logger, record)
    finally:
        _thread.in_handlers = False


class _Stream:
    """Stands in for `sys.stdout` or `sys.stderr`, or for the `buffer` of one."""

    def __init__(self, inner: Any, source: str, echo: bool, takes: type[str | bytes] = str) -> None:
        self._inner, self._source, self._echo, self._takes = inner, source, echo, takes

    def write(self, data: Any) -> int:
        if self._takes is bytes:
            sent = _send(self._source, codecs.decode(data, errors="backslashreplace"))
        else:
            sent = isinstance(data, str) and _send(self._source, data)
        return len(data) if sent and not self._echo else int(self._inner.write(data) or 0)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return _Stream(found, self._source, self._echo, bytes) if name == "buffer" else found
