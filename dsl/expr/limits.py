"""Limits, and the state of one evaluation that is counted against them."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from cellmesh.dsl.expr.errors import LimitError

MAX_LENGTH = 250_000
MAX_NESTING = 80
MAX_STEPS = 5_000_000
MAX_PATTERN_LENGTH = 10_000
MAX_PATTERN_MEMORY = 1024 * 1024
MAX_PRECISION = 100

CHARS_PER_STEP = 8
CALL_STEPS = 4
SLOW_STEPS = 25
"""For work of a few microseconds: an absorbed error, or a date that is parsed or printed."""


class Scope(Struct):
    """Steps are counted rather than timed, so that a replay passes or fails exactly as the run did."""

    names: Mapping[str, Any]
    steps: int = MAX_STEPS
    bound: dict[int, Any] = {}
    """The variables of macros, by how many others are bound outside them."""
    patterns: dict[str, Any] = {}

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise too_costly()

    def spend_text(self, chars: int) -> None:
        self.steps -= chars // CHARS_PER_STEP
        if self.steps < 0:
            raise too_costly()


def too_costly() -> LimitError:
    return LimitError(
        f"the evaluation is past the cost limit of {MAX_STEPS:,} steps; do this work in a skill"
    )


def too_nested(offset: int) -> LimitError:
    return LimitError(f"the expression is nested more than {MAX_NESTING} deep; split it up", offset)
