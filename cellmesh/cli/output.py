"""Writing to the terminal. Whatever passes through here is text: never markup, never an escape."""

import io
import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TextIO

import msgspec
import typer

_IN_PROSE = "\u00a0\u200c\u200d\u202f\u3000"
_reserved: list[TextIO] = []
"""The real standard output, once `reserve_stdout` has taken it."""


def prepare_streams() -> None:
    """A character that the locale cannot write is spelled out, and does not end the command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def reserve_stdout() -> None:
    """From now on what skills and their child processes print goes to standard error."""
    sys.stdout.flush()
    descriptor = os.dup(sys.stdout.fileno())
    _reserved.append(os.fdopen(descriptor, "w", encoding=sys.stdout.encoding, errors="backslashreplace"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdout = sys.stderr


def printable(text: str) -> str:
    """On one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(*lines: str) -> None:
    """The result of a command, on standard output."""
    print(*map(printable, lines), sep="\n", file=_reserved[0] if _reserved else sys.stdout, flush=True)


def warn(*warnings: object) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def note(*lines: str) -> None:
    """Progress, advice and errors, on standard error."""
    print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def flowing(text: str, indent: str, stream: TextIO) -> None:
    """Text that may begin and end in the middle of a line."""
    lines = text.replace("\r", "").replace("\t", "    ").split("\n")
    print(f"\n{indent}".join(map(_legible, lines)), end="", file=stream, flush=True)


def _legible(text: str) -> str:
    """Prose needs its joiners and its kinds of space, which move no cursor."""
    return "".join(char if char in _IN_PROSE else printable(char) for char in text)


def confirm(question: str) -> None:
    """Abort unless the answer is yes. The event loop's handler of Ctrl-C would leave the question open."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        typer.confirm(printable(question), abort=True, err=True)
    finally:
        signal.signal(signal.SIGINT, handler)


def emit(value: object) -> None:
    """One line of JSON, in ASCII. Structs, dataclasses, enums and times are converted."""
    say(json.dumps(msgspec.to_builtins(value)))


def answer(as_json: bool, value: object, *lines: str) -> None:
    """The result of a command: `value` under --json, and otherwise `lines`."""
    if as_json:
        emit(value)
    else:
        say(*lines)


def pretty(value: object) -> list[str]:
    """Indented JSON for people. It is still JSON after `printable`, and in any locale."""
    plain = msgspec.to_builtins(value)
    lines = json.dumps(plain, indent=2, ensure_ascii=False).split("\n")
    if (sys.stdout.encoding or "").lower() == "utf-8" and all(map(str.isprintable, lines)):
        return lines
    return json.dumps(plain, indent=2).split("\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns that are never cut, so that ids can be copied and lines searched. None is blank."""
    cells = [[title.upper() for title in header]]
    cells += [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def when(moment: datetime) -> str:
    """In the local time zone."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def value(result: object, as_json: bool) -> None:
    """A result that is JSON either way: on one line for programs, indented for people."""
    if as_json:
        emit(result)
    else:
        say(*pretty(result))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
