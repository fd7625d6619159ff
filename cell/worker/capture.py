"""Sending what a skill prints and logs to its own attempt, however many run side by side.

It changes the whole process, so only a worker does it.
"""

import codecs
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cellmesh.cell.worker import child_output
from cellmesh.executors.functions.marks import current
from cellmesh.executors.ports import Context, Output

PIECE = 64 * 1024
"""A longer write is sent in pieces."""
LEVELS = (
    (logging.CRITICAL, "critical"),
    (logging.ERROR, "error"),
    (logging.WARNING, "warning"),
    (logging.INFO, "info"),
)

_STARTER = "_cellmesh_attempt"

_formatter = logging.Formatter("%(name)s: %(message)s")
_call_handlers = logging.Logger.callHandlers
_submit = ThreadPoolExecutor.submit
_start = threading.Thread.start
_worker = os.getpid()


class _Thread(threading.local):
    in_handlers = False
    """A record that a handler writes to standard error is in the log already."""


_thread = _Thread()


def track() -> None:
    """Replace the standard streams. What no skill writes still goes to them, as does all of a forked child's.

    A handler on the root logger would turn `basicConfig` and Python's default handler off, and would miss
    loggers that do not propagate. So records are taken on their way to the handlers.
    """
    sys.stdout, sys.stderr = _Stream(sys.stdout, "stdout"), _Stream(sys.stderr, "stderr")
    logging.Logger.callHandlers = _capture_record  # type: ignore[method-assign, assignment]
    logging.getLogger().setLevel(logging.INFO)
    ThreadPoolExecutor.submit = _submit_for_attempt  # type: ignore[method-assign, assignment]
    threading.Thread.start = _start_for_attempt  # type: ignore[method-assign, assignment]


def _attempt() -> Callable[[], Context] | None:
    """Whose output this thread writes."""
    if (attempt := current.get(None)) is not None:
        return attempt[0]
    return getattr(threading.current_thread(), _STARTER, None)


def _start_for_attempt(thread: threading.Thread) -> None:
    """What a thread prints after its attempt has ended must not reach another run's log, or the cell's."""
    if (attempt := _attempt()) is not None:
        setattr(thread, _STARTER, attempt)
    _start(thread)


def _submit_for_attempt(
    executor: ThreadPoolExecutor, function: Callable[..., Any], /, *places: Any, **names: Any
) -> Future[Any]:
    """A task belongs to the attempt that submits it, whichever attempt started the pool's thread."""
    if (attempt := current.get(None)) is None:
        return _submit(executor, function, *places, **names)

    def task() -> Any:
        token = current.set(attempt)
        try:
            return function(*places, **names)
        finally:
            current.reset(token)
            child_output.drain(attempt[0])

    return _submit(executor, task)


def _send(source: str, text: str) -> bool:
    """False outside a skill."""
    if (attempt := _attempt()) is None or os.getpid() != _worker:
        return False
    send = attempt().send
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    for start in range(0, len(text), PIECE):
        send(Output("handler" if _thread.in_handlers else source, text[start : start + PIECE]))
    return True


def _capture_record(logger: logging.Logger, record: logging.LogRecord) -> None:
    if _attempt() is None or _thread.in_handlers:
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

    def __init__(self, inner: Any, source: str, takes: type[str | bytes] = str) -> None:
        self._inner, self._source, self._takes = inner, source, takes

    def write(self, data: Any) -> int:
        if self._takes is bytes:
            sent = _send(self._source, codecs.decode(data, errors="backslashreplace"))
        else:
            sent = isinstance(data, str) and _send(self._source, data)
        return len(data) if sent else int(self._inner.write(data) or 0)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return _Stream(found, self._source, bytes) if name == "buffer" else found
