"""From JSON to the type that a hint names.

msgspec converts single values, and pydantic its own types. The walk through containers, classes and unions
is done here, because msgspec refuses a whole type for one part that it does not know, takes few unions,
and drops unknown fields.
"""

import dataclasses
import inspect
import sys
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import msgspec

from cellmesh.dsl.faults import Place, choices, place_text
from cellmesh.dsl.values import DOUBLE_DIGITS, Json, is_exact
from cellmesh.executors.file_references import KEY
from cellmesh.executors.functions import hints, models
from cellmesh.executors.functions.hints import Hint, Scope
from cellmesh.executors.functions.results import is_scalar, is_text, to_json

Converter: TypeAlias = Callable[[Json], Any]

SEQUENCES: dict[object, Callable[[list[Any]], object]] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    deque: deque,
    abc.Iterator: iter,
}
MAPPINGS: dict[object, Callable[[dict[Any, Any]], object]] = {
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    OrderedDict: OrderedDict,
    Counter: Counter,
    defaultdict: partial(defaultdict, None),
}
_JSON_NAMES = {NoneType: "null", dict: "a map", list: "a list", str: "text"}
_FORMS = {
    "date": "2026-01-31",
    "datetime": "2026-01-31T09:30:00Z",
    "time": "09:30:00",
    "timedelta": "PT90S",
    "Decimal": "1234.50",
}

_tried: ContextVar[dict[tuple[int, str], tuple[Json, Any]]] = ContextVar("cellmesh.tried")
"""What each union made of each value in this call. Without it, a recursive union takes exponential time."""


class Mismatch(Exception):
    """A value that does not fit its hint."""

    def __init__(self, problem: str, place: Place = ()) -> None:
        self.problem, self.place = problem, place

    def __str__(self) -> str:
        return f"{place_text(self.place)}: {self.problem}"


class _Ambiguous(Mismatch):
    """A value that could have been written by either of two classes."""


def converted(arguments: dict[str, Json], converters: Mapping[str, Converter], others: Converter) -> Any:
    """Raises `Mismatch`."""
    token = _tried.set({})
    try:
        return {name: _at(name, converters.get(name, others), value) for name, value in arguments.items()}
    finally:
        _tried.reset(token)


def converter(hint: Hint, default: object = ...) -> Converter:
    """It reads the hint on first use, when every name is defined, and a recursive one only as needed."""

    @cache
    def built() -> Converter:
        try:
            return _built(*hint.resolved())
        except RecursionError:  # The value is deep, which says nothing about the hint.
            raise
        except Exception:
            return unchanged

    return lambda value: None if value is None and default is None else built()(value)


def unchanged(value: Json) -> Json:
    return value


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "__get_pydantic_core_schema__") or hasattr(cls, "__pydantic_validator__")


def required_keys(typed_dict: Any, declared: Mapping[str, Hint]) -> list[str]:
    def is_required(name: str) -> bool:
        # The class cannot see `Required` or `NotRequired` in a hint that is text.
        text = getattr(declared[name].type, "__forward_arg__", "")
        return "NotRequired[" not in text and ("Required[" in text or name in typed_dict.__required_keys__)

    return [*filter(is_required, declared)]


def _built(hint: Any, scope: Scope) -> Converter:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if origin is Annotated:
        return _annotated(Hint(parts[0], scope).resolved(), parts[1:])
    if origin is Union or origin is UnionType:
        return _union([Hint(part, scope).resolved() for part in parts])
    if origin is Literal:
        return partial(_choice, [(part.value if isinstance(part, Enum) else part, part) for part in parts])
    if hint is None or hint is NoneType:
        return partial(_scalar, NoneType)
    if not isinstance(origin, type):
        return unchanged
    if hasattr(origin, "__cellmesh_from_json__"):
        return partial(_made, origin.__cellmesh_from_json__)
    if is_pydantic(origin):
        return _pydantic(hint, scope)
    if hasattr(origin, "__get_validators__") and hasattr(origin, "parse_obj"):  # pydantic 1
        return lambda value: _exact(_made(origin.parse_obj, value), value)
    return _container(origin, [Hint(part, scope) for part in parts]) or _instance(origin, parts, scope)


def _container(cls: type, parts: list[Hint]) -> Converter | None:
    first, second, *_ = [*map(converter, parts), unchanged, unchanged]
    if cls is tuple and parts and parts[-1].type is not ...:
        return partial(_tuple, [*map(converter, parts)])
    if cls is tuple or cls in SEQUENCES:
        return partial(_sequence, SEQUENCES.get(cls, tuple), first)
    if cls is abc.Iterable:  # Text and maps are iterable too.
        return lambda value: value if type(value) in (str, dict) else _sequence(list, first, value)
    if cls in MAPPINGS:
        return partial(_mapping, MAPPINGS[cls], first, second)
    return None


def _instance(cls: Any, parts: tuple[Any, ...], scope: Scope) -> Converter:
    if issubclass(cls, Enum):
        return partial(_member, cls)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return _typed_dict(cls, scope.applied(cls, parts))
    if any(hasattr(cls, each) for each in ("__dataclass_fields__", "__attrs_attrs__", "__struct_fields__")):
        return _record(cls, scope.applied(cls, parts))
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):  # A named tuple is stored as a list.
        record, names = _record(cls, scope.applied(cls, parts)), vars(cls).get("_fields") or cls._fields
        fits = range(len(names) + 1)
        return lambda v: record(
            dict(zip(names, v, strict=False)) if type(v) is list and len(v) in fits else v
        )
    if is_text(cls):
        return lambda value: _made(cls, _scalar(str, value))
    if (numpy := sys.modules.get("numpy")) and cls is numpy.ndarray:
        item = next(iter(get_args(parts[1])), None) if len(parts) == 2 else None
        return partial(_array, numpy, item if item in numpy.sctypeDict.values() else None)
    base: Any = next((each for each in cls.__mro__ if is_scalar(each)), None)
    if base is cls:
        return partial(_scalar, cls)
    if base in (str, int, float):
        return lambda value: _made(cls, _scalar(base, value))
    return unchanged if base is None else partial(_scalar, base)


def _at(key: str | int, convert: Converter, value: Json) -> Any:
    try:
        return convert(value)
    except Mismatch as mismatch:
        mismatch.place = (key, *mismatch.place)
        raise


def _expected(what: str, value: Json) -> Mismatch:
    """It names the value's type alone, since the value may be confidential."""
    return Mismatch(f"expected {what}, got {_JSON_NAMES.get(type(value), type(value).__name__)}")


def _made(make: Callable[..., Any], /, *values: Any, **fields: Any) -> Any:
    """These errors are how a constructor or a validator refuses a value."""
    try:
        return make(*values, **fields)
    except (ValueError, TypeError, AssertionError, ArithmeticError) as error:
        raise Mismatch(str(error) or type(error).__name__) from error


def _scalar(cls: Any, value: Json) -> Any:
    if type(value) is cls:
        return value
    if cls is int and type(value) is float and value.is_integer():  # JSON has one kind of number.
        return int(value)
    try:
        made: Any = msgspec.convert(value, cls)
    except (ValueError, ArithmeticError, msgspec.ValidationError) as error:
        with suppress(
            AttributeError, TypeError, ValueError
        ):  # ISO 8601 may leave out the seconds, or the time.
            return cls.fromisoformat(value)
        if str(error).startswith("Expected"):
            raise _expected("null" if cls is NoneType else cls.__name__, value) from None
        form = f", written like {_FORMS[cls.__name__]}" if cls.__name__ in _FORMS else ""
        raise Mismatch(f"expected {cls.__name__}{form}: {error}") from None
    if cls.__name__ != "Decimal":
        return made
    if not made.is_finite():
        raise Mismatch("expected a finite Decimal")
    return _exact(made, value) if type(value) is float and not is_exact(value) else made


def _exact(made: Any, value: Json) -> Any:
    """Refuses a Decimal that was made of a double which may differ from the amount that was meant."""
    rounded = {each for _, each in models.parts(value) if type(each) is float and not is_exact(each)}
    for place, each in models.parts(made) if rounded else ():
        if type(each).__name__ == "Decimal" and float(each) in rounded:
            raise Mismatch(
                f"a number this large or with over {DOUBLE_DIGITS} digits is not exact: "
                "give a Decimal as text, in quotes or from '%.2f'.format([x])",
                place,
            )
    return made


def _choice(options: list[tuple[Any, Any]], value: Json) -> Any:
    for written, meant in options:
        if written == value and isinstance(written, bool) == isinstance(value, bool):
            return meant
    raise Mismatch(f"expected one of {', '.join(repr(written) for written, _ in options[:20])}")


def _member(cls: type[Enum], value: Json) -> Enum:
    if not isinstance(value, bool):
        with suppress(ValueError, TypeError):  # This also serves flags and `_missing_`.
            return cls(value)
    return _choice([(msgspec.json.decode(msgspec.json.encode(m.value)), m) for m in cls], value)  # type: ignore[no-any-return]


def _sequence(make: Callable[[list[Any]], object], item: Converter, value: Json) -> Any:
    if type(value) is not list:
        raise _expected("a list", value)
    return _made(make, [_at(index, item, each) for index, each in enumerate(value)])


def _tuple(items: list[Converter], value: Json) -> tuple[Any, ...]:
    if type(value) is not list:
        raise _expected("a list", value)
    if len(value) != len(items):
        raise Mismatch(f"expected a list of {len(items)}, got one of {len(value)}")
    return tuple(_at(index, items[index], each) for index, each in enumerate(value))


def _mapping(make: Callable[[dict[Any, Any]], object], key: Converter, item: Converter, value: Json) -> Any:
    def from_text(text: str) -> Any:
        try:
            return key(text)
        except Mismatch as mismatch:
            with suppress(ValueError, RecursionError, Mismatch, msgspec.DecodeError):
                return key(msgspec.json.decode(text))  # JSON writes a number as text where it is a key.
            raise Mismatch(f"as a key, {mismatch.problem}") from None

    if type(value) is not dict:
        raise _expected("a map", value)
    made = {_at(name, from_text, name): _at(name, item, each) for name, each in value.items()}
    if len(made) < len(value):
        raise Mismatch("two keys stand for the same value")
    return make(made)


def _array(numpy: Any, item: type | None, value: Json) -> Any:
    if type(value) is not list:
        raise _expected("a list", value)
    array = _made(numpy.asarray, value)
    if item is None:
        return array
    typed = _made(array.astype, item)
    if typed.dtype.kind in "biuf" and (
        array.dtype.kind not in "biuf" or (typed.dtype.kind != "f" and (typed != array).any())
    ):
        raise Mismatch(f"expected a list of {item.__name__}")
    return typed


def _fields(converters: Mapping[str, Converter], required: Iterable[str], value: Json) -> dict[str, Any]:
    if type(value) is not dict:
        raise _expected("a map", value)
    for name in required:
        if name not in value:
            raise Mismatch("this field is missing", (name,))
    return {name: _at(name, converters.get(name, unchanged), each) for name, each in value.items()}


def _typed_dict(cls: Any, scope: Scope) -> Converter:
    """It keeps keys that it does not declare, as its type allows."""
    declared = hints.fields(cls, scope)
    converters = {name: converter(hint) for name, hint in declared.items()}
    return partial(_fields, converters, required_keys(cls, declared))


def _record(cls: Any, scope: Scope) -> Converter:
    """A class that is made from its fields by name."""
    declared = hints.fields(cls, scope)
    derived: dict[str, str] = {}  # Its results have these attributes, but its constructor does not take them.
    written: dict[str, str] = {}
    if dataclasses.is_dataclass(cls):
        derived = {each.name: each.name for each in dataclasses.fields(cls) if not each.init}
    for each in getattr(cls, "__attrs_attrs__", ()):
        alias = getattr(each, "alias", None) or each.name.lstrip("_")
        derived |= {} if each.init else {alias: each.name}
        own = declared.get(each.name) or Hint(each.type or Any, scope)
        declared[alias] = Hint(Any, scope) if each.converter and each.init else own
    if issubclass(cls, msgspec.Struct):
        written = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
    taken = inspect.signature(cls, **hints.LAZY).parameters.values()
    others = any(each.kind is each.VAR_KEYWORD for each in taken)
    named = {written.get(p.name, p.name): p for p in taken if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    converters = {
        key: converter(declared.get(each.name) or Hint(each.annotation, scope), each.default)
        for key, each in named.items()
    }
    required = [key for key, each in named.items() if each.default is each.empty]
    config = getattr(cls, "__struct_config__", None)
    if config is not None and config.tag is not None:
        converters[config.tag_field] = partial(_choice, [(config.tag, config.tag)])

    def convert(value: Json) -> Any:
        for key in value if type(value) is dict and not others else ():
            if key not in converters and key not in derived:
                raise Mismatch(
                    f"{cls.__name__} has no such field ({choices(key, named) or 'it has none'})", (key,)
                )
        given = _fields(converters, required, value).items()
        kept = ((k, v) for k, v in given if k in named or not (k in derived or k in converters))
        made = _made(cls, **{named[k].name if k in named else k: v for k, v in kept})
        for key, name in derived.items():
            if key in value and key not in named and not _holds(made, name, value[key]):
                item = _at(key, converter(declared[key], None), value[key])
                _made(object.__setattr__, made, name, item)
        return made

    return convert


def _holds(record: object, name: str, value: Json) -> bool:
    """What a constructor has worked out again is kept, since a hint may not say how to read it."""
    with suppress(Exception):
        return bool(to_json(getattr(record, name)) == value)
    return False


def _union(members: list[Hint]) -> Converter:
    """A value that is of one of the types already stays as it is. Otherwise see `_best`."""
    exact = {each.type for each in members if each.type in (NoneType, bool, int, float, str)}
    members = [each for each in members if each.type is not NoneType]
    members.sort(key=lambda each: each.type in (Any, object, hints.Unknown))
    converters, identity = [*map(converter, members)], repr([each.type for each in members])
    names = " or ".join(getattr(each.type, "__name__", "?") for each in members)

    def convert(value: Json) -> Any:
        if type(value) in exact:
            return value
        tried, key = _tried.get() if type(value) in (dict, list) else {}, (id(value), identity)
        if key not in tried:
            fits, found = [], []
            for each in converters:
                try:
                    fits.append(each(value))
                except Mismatch as mismatch:
                    found.append(mismatch)
                except Exception:  # From the constructor of a class that is not needed.
                    if not fits:
                        raise
            tried[key] = value, _verdict(fits, found, names, value)
        if isinstance(made := tried[key][1], Mismatch):
            raise type(made)(made.problem, made.place)
        return made

    return convert


def _verdict(fits: list[Any], found: list[Mismatch], names: str, value: Json) -> Any:
    """What a union makes of a value, or the `Mismatch`."""
    if ambiguous := next((each for each in found if isinstance(each, _Ambiguous)), None):
        return ambiguous
    if fits:
        return fits[0] if len(fits) == 1 or fits[0] is value else _best(fits, value)
    closest = max(found, key=lambda each: len(each.place))
    return _expected(names, value) if len(found) > 1 and not closest.place else closest


def _best(fits: list[Any], value: Json) -> Any:
    """The first that is written like the value, or else the first. It refuses two classes that fit alike."""

    def is_its_form(made: object) -> bool:
        if made is value:  # From a member that takes anything.
            return False
        with suppress(Exception):
            written = to_json(made)
            return _same_keys(written, value) if type(value) in (dict, list) else bool(written == value)
        return False

    first, *rest = [*filter(is_its_form, fits)] or fits[:1]
    own = models.classes(first) if rest else {}
    for other in rest:
        for place, cls in models.classes(other).items():
            if own.get(place, cls) is not cls:
                return _Ambiguous(
                    f"it could be a {own[place].__name__} or a {cls.__name__}, which are written alike: "
                    "tell them apart, as by a Literal field with another value in each",
                    place,
                )
    return first


def _same_keys(one: Json, other: Json) -> bool:
    if type(one) is dict and type(other) is dict:
        return KEY in one or (one.keys() == other.keys() and all(_same_keys(one[k], other[k]) for k in one))
    return type(one) is not list or type(other) is not list or all(map(_same_keys, one, other))


def _annotated(base: Hint, notes: tuple[Any, ...]) -> Converter:
    makers = {type(note).__module__.partition(".")[0] for note in notes}
    whole: Any = Annotated[(base.type, *notes)]
    own = _built(*base)
    with suppress(Exception):
        if "pydantic" in sys.modules and makers & {"pydantic", "annotated_types"}:
            return _pydantic(whole, base.scope, strict=base.type in (bool, int, float) or None)
        if "msgspec" in makers:
            msgspec.json.Decoder(whole)
            convert = partial(_made, msgspec.convert, type=whole)
            return (lambda value: _exact(convert(value), value)) if "Decimal" in repr(whole) else convert
    return own


def _pydantic(hint: Any, scope: Scope, strict: bool | None = None) -> Converter:
    from pydantic import TypeAdapter, ValidationError

    if not getattr(hint, "__pydantic_complete__", True) and hasattr(hint, "model_rebuild"):
        hint.model_rebuild(_types_namespace={**scope.module, **scope.local_types})
    adapter = TypeAdapter(hint)
    if not getattr(adapter, "pydantic_complete", True):
        raise NameError("pydantic cannot resolve a name in the hint")
    renamer = models.Renamer(adapter.core_schema)

    def convert(value: Json) -> Any:
        try:
            return adapter.validate_json(msgspec.json.encode(renamer.readable(value)), strict=strict)
        except ValidationError as error:
            first, *rest = error.errors()
            more = f" (and {len(rest)} more)" if rest else ""
            raise Mismatch(first["msg"] + more, first["loc"]) from None

    has_decimal = "'type': 'decimal'" in repr(adapter.core_schema)
    return (lambda value: _exact(convert(value), value)) if has_decimal else convert
