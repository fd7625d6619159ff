"""Keeps a cell's own MCP traffic out of the log, and leaves alone what the program logs with the same SDK.

The SDK logs addresses, which may hold secrets, and whole messages. What matters of a failure reaches the
step's error, masked.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SDK = ("mcp", "client", "httpx2", "httpcore2")
_LOADED_LATER = ("connection", "http11", "http2", "proxy", "socks")
_ours = ContextVar("ours", default=False)


@contextmanager
def ours() -> Iterator[None]:
    """Marks this task, and those that it starts, as the cell's."""
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


@contextmanager
def unlogged() -> Iterator[None]:
    """While the block lasts, the SDK's loggers drop the records of marked tasks."""

    def is_theirs(record: logging.LogRecord) -> bool:
        return not _ours.get()

    names = {name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] in _SDK}
    loggers = [logging.getLogger(name) for name in names | {f"httpcore2.{part}" for part in _LOADED_LATER}]
    for logger in loggers:
        logger.addFilter(is_theirs)
    try:
        with ours():
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_theirs)
