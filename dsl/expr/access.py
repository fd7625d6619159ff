"""Reading from and writing into lists and maps."""

from typing import Any

from cellmesh.dsl.expr.errors import ExpressionError
from cellmesh.dsl.expr.kinds import NOTHING, NUMBERS, Maybe, Partial, kind_of, shown_key, to_key
from cellmesh.dsl.expr.limits import Scope

_ABSENT = object()


def select(value: Any, key: Any, optional: bool, owner: str | None) -> Any:
    """`value[key]`. `owner` is the free name that holds `value`, if one does."""
    if type(value) is Maybe:
        if value is NOTHING:
            return NOTHING
        value, optional = value.value, True
    found = _find(value, key)
    if found is not _ABSENT:
        return Maybe(found) if optional else found
    if optional:
        return NOTHING
    raise ExpressionError(_missing(value, key, owner))


def present(value: Any, key: Any) -> bool:
    if type(value) is Maybe:
        return value is not NOTHING and _find(value.value, key) is not _ABSENT
    return _find(value, key) is not _ABSENT


def insert(scope: Scope, entries: dict[Any, Any], key: Any, value: Any) -> None:
    if type(key) is str:
        scope.spend_text(len(key))
    elif type(key) is float:
        raise ExpressionError("a map key is a string, an int, a uint or a bool, not double")
    else:
        key = to_key(key)
    if key in entries:
        raise ExpressionError(f"the map repeats the key {shown_key(key)}")
    entries[key] = value


def _find(value: Any, key: Any) -> Any:
    if type(value) is dict or type(value) is Partial:
        return value.get(to_key(key), _ABSENT)
    if type(value) is list and type(key) in NUMBERS:
        if type(key) is float and not key.is_integer():
            raise ExpressionError(f"a list index is a whole number, not {key}")
        return value[int(key)] if 0 <= key < len(value) else _ABSENT
    wanted = shown_key(key) if type(key) in (str, int) else f"a key of type {kind_of(key)}"
    if value is None:
        raise ExpressionError(
            f"cannot read {wanted} from null: the value is there, but null; test it with != null"
        )
    raise ExpressionError(f"cannot read {wanted} from a value of type {kind_of(value)}")


def _missing(value: Any, key: Any, owner: str | None) -> str:
    shown = shown_key(key)
    if type(value) is list:
        return f"index {shown} is out of range for a list of {len(value)}; test size() first"
    plain = type(key) is str and shown[1:-1].isascii() and shown[1:-1].isidentifier()
    test = f"has({owner or '...'}{f'.{key}' if plain else f'[{shown}]'})"
    if owner == "nodes":
        return f"node {shown} has no output: it was skipped or has not completed; test {test} first"
    return f"no such key {shown}{f' in {owner}' if owner else ''}: it is missing, not null; test {test} first"
