"""The one place where a user's mistake becomes a message and exit status 2."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import typer

from cellmesh.cell.client.errors import ClientError, NotFound
from cellmesh.cell.config import ConfigError
from cellmesh.cell.home.folder import HomeError
from cellmesh.cli import output
from cellmesh.coordinator.runs.loading import Damaged
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.faults import DocumentError
from cellmesh.executors.effects.config import SecretError
from cellmesh.executors.functions.descriptions import SkillError
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import StoreError

KNOWN = (
    ClientError,
    ConfigError,
    Damaged,
    DocumentError,
    ExpressionError,
    HomeError,
    Malformed,
    OSError,
    SecretError,
    SkillError,
    StoreError,
    Untrusted,
    typer.TyperException,
)


class Exit(IntEnum):
    BAD = 1
    """The run or the verdict is bad."""
    WRONG = 2
    """The call or the document is wrong."""
    INTERRUPTED = 130


@contextmanager
def reported(*, as_json: bool) -> Iterator[None]:
    try:
        with closed_pipe():
            yield
    except typer.Abort:
        sys.exit(Exit.INTERRUPTED)
    except KNOWN as error:
        lines = _lines(error)
        with closed_pipe():
            for line in lines:
                output.note(line if isinstance(error, DocumentError) else f"cellmesh: {line}")
            if as_json:
                faults = {"faults": error.faults} if isinstance(error, DocumentError) else {}
                output.emit({"error": "\n".join(lines), **faults})
        sys.exit(Exit.WRONG)


@contextmanager
def closed_pipe() -> Iterator[None]:
    """A reader such as `head` has seen enough, which needs no message."""
    try:
        yield
    except BrokenPipeError:
        # Python flushes both streams once more as it exits.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(Exit.WRONG)


def _lines(error: Exception) -> list[str]:
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        message = getattr(error, "format_message", error.__str__)()
        return [f"{message} See `{context.command_path if context else 'cellmesh'} --help`."]
    if isinstance(error, OSError) and error.filename is not None:
        return [f"cannot use {error.filename}: {error.strerror}"]
    if isinstance(error, NotFound) and error.field == "run" and str(error).startswith("there is no run"):
        return [f"{error}: `cellmesh runs` lists them"]
    return str(error).split("\n")
