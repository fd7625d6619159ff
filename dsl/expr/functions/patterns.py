"""Regular expressions, by RE2, whose time is bounded by the size of the pattern times that of the text."""

from functools import lru_cache
from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError, LimitError, quoted
from cellmesh.dsl.expr.functions.table import Table
from cellmesh.dsl.expr.limits import MAX_PATTERN_LENGTH, MAX_PATTERN_MEMORY, Scope

TABLE = Table()

_COMPILE_STEPS = 100
_CLASS_STEPS = 2_000
_REFUSAL_STEPS = 100_000
_MATCH_STEPS = 15
_WORK_PER_STEP = 32


@TABLE.define("matches", str, str)
@TABLE.define(".matches", str, str)
def _matches(scope: Scope, text: str, pattern: str) -> bool:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise LimitError(f"the pattern is longer than {MAX_PATTERN_LENGTH:,} characters")
    # Every evaluation pays for its patterns, so that its cost never depends on what the process has cached.
    if pattern not in scope.patterns:
        classes = pattern.count("\\p") + pattern.count("\\P")
        scope.spend(_COMPILE_STEPS + 4 * len(pattern) + _CLASS_STEPS * classes)
        scope.patterns[pattern] = program = _program(pattern)
        scope.spend(_REFUSAL_STEPS if isinstance(program, str) else 10 * program.programsize)
    program = scope.patterns[pattern]
    if isinstance(program, str):
        raise ExpressionError(f"{quoted(pattern)} is not an RE2 pattern: {quoted(program)}")
    data = text.encode()
    scope.spend(_MATCH_STEPS + len(data) * program.programsize // _WORK_PER_STEP)
    return program.search(data) is not None


@lru_cache(maxsize=64)
def _program(pattern: str) -> Any:
    """The compiled pattern, or the reason why there is none."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = MAX_PATTERN_MEMORY
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0]
        return reason.decode(errors="replace") if isinstance(reason, bytes) else str(reason)
