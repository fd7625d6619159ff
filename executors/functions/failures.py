"""What an exception means for its step, and how it reads. No exception, however odd, makes this raise."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import cache
from itertools import islice
from typing import Any, TypeGuard

from msgspec import Struct, structs

from cellmesh.executors.functions.unanswered import connecting_in, is_cut_off, is_unsent
from cellmesh.executors.ports import Denied, Rejected, Transient, Uncertain

MAX_TEXT = 256_000
"""Far more than is kept, because secrets are masked before the text is cut to its final length."""
MAX_LINKED = 10_000
"""How many of an exception's causes and members are looked at."""
MAX_RETRY_SECONDS = 1e9
MAX_TYPES = 32
MAX_TYPE = 255

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class FailureKind(StrEnum):
    """Of several failures at once, the earliest in this list decides."""

    UNCERTAIN = "uncertain"
    DENIED = "denied"
    REJECTED = "rejected"
    TRANSIENT = "transient"
    UNUSABLE = "unusable"
    """The skill returned, but its result cannot be kept."""
    CANCELLED = "cancelled"
    MISPLACED = "misplaced"
    """Only of a provider."""


class Failure(Struct, frozen=True):
    """Its texts are not masked yet."""

    kind: FailureKind
    message: str
    retry_after: int = 0
    """In milliseconds."""
    traceback: str = ""
    types: tuple[str, ...] = ()
    """The names of the exception's class and of its base classes."""


_KINDS = {
    Uncertain: FailureKind.UNCERTAIN,
    Denied: FailureKind.DENIED,
    Rejected: FailureKind.REJECTED,
    Transient: FailureKind.TRANSIENT,
}


def classify(error: BaseException, package: str = "") -> Failure:
    """`package` is the skill's top-level module, which is the user's code even where it is installed."""
    try:
        stated = list(_stated(error))
        for cls, kind in _KINDS.items():
            if found := [each for each in stated if issubclass(type(each), cls)]:
                text = _text(found[0]) or type(found[0]).__name__
                shown = _first(error)
                if not issubclass(type(shown), tuple(_KINDS)) and not _is_group(error):
                    outer = summary(shown, package)
                    text = outer if text in outer else f"{outer}, after: {text}"
                wait = max((_retry_after(each) for each in found), default=0) if cls is Transient else 0
                types = _types(found[0] if _is_group(error) else error)
                return Failure(kind, _bounded(text), wait, formatted(error), types)
        asyncio = sys.modules.get("asyncio")
        cancelled = asyncio is not None and issubclass(type(error), asyncio.CancelledError)
        kind = FailureKind.CANCELLED if cancelled else FailureKind.TRANSIENT
        return Failure(kind, summary(error, package), 0, formatted(error), _types(_first(error)))
    except BaseException:
        kinds = (kind for cls, kind in _KINDS.items() if issubclass(type(error), cls))
        name = type(error).__name__
        return Failure(next(kinds, FailureKind.TRANSIENT), name, types=(_bounded(name)[:MAX_TYPE],))


def classify_skill(error: BaseException, package: str) -> Failure:
    """Unlike our own providers, a skill need not say that a request of its got no answer."""
    failure = classify(error, package)
    with suppress(BaseException):
        if failure.kind is not FailureKind.CANCELLED and _is_unanswered(error):
            return structs.replace(failure, kind=FailureKind.UNCERTAIN, retry_after=0)
    return failure


def _is_unanswered(error: BaseException) -> bool:
    """Whether `error` holds a timeout or a lost connection that no exception of ours has judged.

    A failure to connect excuses its own causes, and not an earlier request that it followed.
    """
    pending = [(error, False)]
    seen: set[tuple[int, bool]] = set()
    while pending and len(seen) < MAX_LINKED:
        each, unsent = pending.pop()
        if each is None or (id(each), unsent) in seen or issubclass(type(each), tuple(_KINDS)):
            continue
        seen.add((id(each), unsent))
        file = connecting_in(_slot(each, "__traceback__"))
        unsent = unsent or is_unsent(type(each)) or (file is not None and is_library(file))
        if not unsent and is_cut_off(type(each), _bounded(_text(each))):
            return True
        inner, context = _wrapped(each), _slot(each, "__context__")
        pending += [(member, unsent) for member in inner]
        if not any(member is context for member in inner):
            pending.append((context, False))
    return False


def _types(error: BaseException) -> tuple[str, ...]:
    classes = (cls for cls in type(error).__mro__ if cls not in (BaseException, object))
    names = dict.fromkeys(_bounded(cls.__name__)[:MAX_TYPE] for cls in classes)
    return tuple(islice(names, MAX_TYPES)) or (BaseException.__name__,)


def summary(error: BaseException, package: str = "") -> str:
    """The type, the message, the user's line and the notes. A group is told by its first member."""
    shown = _first(error)
    cls, text = type(shown), _text(shown)
    module = "" if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}."
    said = f"{module}{cls.__qualname__}{': ' if text else ''}{text}"
    if place := _place(shown, package) or _place(error, package):
        said += f" ({place})"
    with suppress(Exception):
        notes: Any = shown.__notes__
        said += "".join(f"; {_text(note)}" for note in islice([notes] if type(notes) is str else notes, 10))
    if _is_group(error) and len(error.exceptions) > 1:
        said += f"; and {len(error.exceptions) - 1} more"
    return _bounded(said)


def formatted(error: BaseException) -> str:
    """The traceback with its causes, from the first frame that is not ours."""
    frames = _slot(error, "__traceback__")
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
    except BaseException:
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frames), summary(error), "\n"]
    return _bounded("".join(lines))


def _stated(error: BaseException) -> Iterator[BaseException]:
    """The outermost exceptions of ours in `error`: what one of them wraps, its raiser has judged already.

    An error that merely arose while ours was handled, as in a fallback, has a meaning of its own. But it
    cannot undo that an effect may have happened.
    """
    pending = [(error, True)]
    seen: set[tuple[int, bool]] = set()
    while pending and len(seen) < MAX_LINKED:
        each, is_wrapped = pending.pop()
        if each is None or (id(each), is_wrapped) in seen:
            continue
        seen.add((id(each), is_wrapped))
        if issubclass(type(each), tuple(_KINDS)):
            if is_wrapped or issubclass(type(each), Uncertain):
                yield each
            continue
        pending.append((_slot(each, "__context__"), False))
        pending += [(member, is_wrapped) for member in reversed(_wrapped(each))]


def _wrapped(error: BaseException) -> list[BaseException]:
    """Its cause, and the exceptions among its members or arguments."""
    members = error.exceptions if _is_group(error) else _slot(error, "args")
    return [each for each in (_slot(error, "__cause__"), *members) if issubclass(type(each), BaseException)]


def _slot(error: BaseException, name: str) -> Any:
    """As the interpreter holds it, whatever a subclass has put in its place."""
    return getattr(BaseException, name).__get__(error)


def _is_group(error: BaseException) -> TypeGuard[BaseExceptionGroup[BaseException]]:
    """`isinstance` would read an attribute, which an odd exception may refuse."""
    return issubclass(type(error), BaseExceptionGroup)


def _first(error: BaseException) -> BaseException:
    while _is_group(error):
        error = error.exceptions[0]
    return error


def _text(value: object) -> str:
    try:
        return str.__str__(str(value))
    except BaseException:
        return "<its message cannot be read>"


def _bounded(text: str) -> str:
    if len(text) > MAX_TEXT:  # At the ends of lines where there are any, so that no secret is cut in two.
        head, tail = text[: MAX_TEXT // 2 - 3], text[-MAX_TEXT // 2 + 3 :]
        text = "\n...\n".join([head.rpartition("\n")[0] or head, tail.partition("\n")[2]])
    return text.encode(errors="replace").decode()


def _place(error: BaseException, package: str) -> str:
    """The last line of the user's that the exception passed through, or else the last of a library's."""
    place, is_users = "", False
    for frame, line in traceback.walk_tb(_slot(error, "__traceback__")):
        file = frame.f_code.co_filename
        top = str(frame.f_globals.get("__name__")).partition(".")[0]
        if file.startswith((_OURS, "<frozen", "<string")) or top == "importlib":
            continue
        own = top == package or not (file.startswith("<") or is_library(file))
        if own or not is_users:
            place, is_users = f"{os.path.basename(file)}, line {line}", own
    return place


@cache
def is_library(file: str) -> bool:
    """Whether a file is part of Python, of an installed package or of cellmesh."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return installed or file.startswith((os.path.dirname(os.__file__) + os.sep, _OURS))


def _retry_after(error: BaseException) -> int:
    """From seconds, a duration, a moment, or either form of the header Retry-After. Otherwise 0."""
    try:
        wait: Any = getattr(error, "retry_after", 0)
        if isinstance(wait, bytes):
            wait = wait.decode()
        if isinstance(wait, str) and ":" in wait:
            from email.utils import parsedate_to_datetime

            wait = parsedate_to_datetime(wait)
            wait = wait.replace(tzinfo=wait.tzinfo or UTC)
        if isinstance(wait, datetime):
            wait = wait - datetime.now(wait.tzinfo)
        seconds = wait.total_seconds() if isinstance(wait, timedelta) else float(wait)
        return int(min(seconds, MAX_RETRY_SECONDS) * 1000) if seconds > 0 else 0
    except Exception:
        return 0
