"""Whether an exception says that a request got no answer, so that the other side may have acted on it.

Clients are known by what they have in common, and none is imported. Most keep the standard library's
exception as a cause. Those that find the end of the stream themselves, or in C, only say so in words.
A false alarm costs an incident or a needless compensation, and a miss can double an effect.
"""

import re
import traceback
from types import TracebackType

_CUT_OFF = frozenset(
    {
        "BrokenPipeError",
        "ConnectionAbortedError",
        "ConnectionClosed",
        "ConnectionResetError",
        "IncompleteRead",
        "IncompleteReadError",
        "ProtocolError",
        "ReadTimeout",
        "SMTPServerDisconnected",
        "SSLEOFError",
        "Timeout",
        "TimeoutError",
        "TimeoutExpired",
        "WriteTimeout",
    }
)
_CUT_OFF_WORDS = re.compile(
    r"(connection|socket) (was |is |has been |already )?(closed|lost|reset)"
    r"|(closed|lost|terminating) (the )?connection"
    r"|server disconnected|eof detected|payload is not completed|deadline exceeded",
    re.IGNORECASE,
)
_UNSENT = re.compile(
    r"(Connect(or)?|Pool)Timeout(Error)?|ConnectionTimeoutError|(Client)?Connect(or)?Error|LocalProtocolError"
)
"""Not `ConnectionTimeout`, which Elasticsearch's client also raises for a read."""
_CONNECTING = frozenset({"connect", "create_connection", "do_handshake"})


def is_cut_off(cls: type[BaseException], text: str) -> bool:
    """A timeout or a lost connection. The words of a built-in class, such as ValueError, do not count."""
    if any(base.__name__ in _CUT_OFF for base in cls.__mro__):
        return True
    return (
        issubclass(cls, Exception)
        and cls.__module__ != "builtins"
        and _CUT_OFF_WORDS.search(text) is not None
    )


def is_unsent(cls: type[BaseException]) -> bool:
    """Whether a client has this class for what goes wrong before it sends a request."""
    return any(_UNSENT.fullmatch(base.__name__) for base in cls.__mro__)


def connecting_in(frames: TracebackType | None) -> str | None:
    """The file that raised the exception, if it did so in a function that makes a connection."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(frames)]
    return codes[-1].co_filename if codes and codes[-1].co_name in _CONNECTING else None
