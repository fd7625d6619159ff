"""Macros: the forms that bind variables and evaluate a body under them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from msgspec import Struct

from cellmesh.dsl.expr.access import insert
from cellmesh.dsl.expr.errors import ExpressionError, LimitError
from cellmesh.dsl.expr.functions.lists import sorted_by
from cellmesh.dsl.expr.kinds import NOTHING, Maybe, as_bool, as_maybe, from_key, kind_of
from cellmesh.dsl.expr.limits import SLOW_STEPS, Scope

Code: TypeAlias = Callable[[Scope], Any]


def decide(scope: Scope, terms: Iterable[Code], decisive: bool, user: str) -> bool:
    """CEL's logic: one decisive term settles it, whatever errors the others give, in any order."""
    failure = None
    for term in terms:
        try:
            if as_bool(term(scope), user) is decisive:
                return decisive
        except LimitError:
            raise
        except ExpressionError as error:
            scope.spend(SLOW_STEPS)
            failure = failure or error
    if failure:
        raise failure.with_traceback(None)
    return not decisive


class Loop(Struct, frozen=True):
    name: str
    slot: int
    paired: bool
    """Whether it binds two variables: index and item, or key and value."""
    condition: Code | None
    body: Code
    steps: int
    """The cost of one pass."""

    def passes(self, scope: Scope, target: Any) -> Iterator[Any]:
        """Binds the variables for each pass that `condition` keeps, and yields the first of them."""
        pairs: Iterable[tuple[Any, Any]]
        if type(target) is list:
            pairs = enumerate(target) if self.paired else zip(target, target, strict=True)
        elif type(target) is dict:
            pairs = zip(map(from_key, target), target.values(), strict=True)
        else:
            raise ExpressionError(f"{self.name} needs a list or a map, not {kind_of(target)}")
        bound, slot, condition = scope.bound, self.slot, self.condition
        for first, second in pairs:
            scope.spend(self.steps)
            bound[slot], bound[slot + 1] = first, second
            if condition is None or as_bool(condition(scope), self.name):
                yield first

    def once(self, scope: Scope, value: Any) -> Any:
        scope.spend(self.steps)
        scope.bound[self.slot] = value
        return self.body(scope)


def _all(loop: Loop, scope: Scope, target: Any) -> bool:
    return decide(scope, (loop.body for _ in loop.passes(scope, target)), False, loop.name)


def _exists(loop: Loop, scope: Scope, target: Any) -> bool:
    return decide(scope, (loop.body for _ in loop.passes(scope, target)), True, loop.name)


def _exists_one(loop: Loop, scope: Scope, target: Any) -> bool:
    return len(_filter(loop, scope, target)) == 1


def _filter(loop: Loop, scope: Scope, target: Any) -> list[Any]:
    return [item for item in loop.passes(scope, target) if as_bool(loop.body(scope), loop.name)]


def _map(loop: Loop, scope: Scope, target: Any) -> list[Any]:
    return [loop.body(scope) for _ in loop.passes(scope, target)]


def _transform_map(loop: Loop, scope: Scope, target: Any) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key in loop.passes(scope, target):
        insert(scope, entries, key, loop.body(scope))
    return entries


def sort_by(
    loop: Loop, scope: Scope, target: Any, check: Callable[[Iterable[Any]], None] | None = None
) -> list[Any]:
    """`check` is given the keys, in their order."""
    pairs = [(item, loop.body(scope)) for item in loop.passes(scope, target)]
    pairs = sorted_by(scope, pairs, [key for _, key in pairs])
    if check:
        check(key for _, key in pairs)
    return [item for item, _ in pairs]


def _opt_map(loop: Loop, scope: Scope, target: Any) -> Maybe:
    return NOTHING if as_maybe(target, loop.name) is NOTHING else Maybe(loop.once(scope, target.value))


def _opt_flat_map(loop: Loop, scope: Scope, target: Any) -> Maybe:
    return as_maybe(_opt_map(loop, scope, target).value, loop.name) if target is not NOTHING else NOTHING


RUN: dict[str, Callable[[Loop, Scope, Any], Any]] = {
    "all": _all,
    "exists": _exists,
    "exists_one": _exists_one,
    "existsOne": _exists_one,
    "map": _map,
    "filter": _filter,
    "sortBy": sort_by,
    "transformList": _map,
    "transformMap": _transform_map,
    "optMap": _opt_map,
    "optFlatMap": _opt_flat_map,
    "cel.bind": Loop.once,
}
