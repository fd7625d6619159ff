"""Finding the skills and lifespans in what a user names: files, modules, functions and objects."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

from cellmesh.executors.functions.descriptions import SkillError as SkillError
from cellmesh.executors.functions.failures import is_library
from cellmesh.executors.functions.hosting import Found, SkillSet
from cellmesh.executors.functions.marks import MARK, UNNAMED, Lifespan, Mark, mark_of, own_name
from cellmesh.executors.functions.modules import imported
from cellmesh.executors.functions.sources import look_again

Source: TypeAlias = Callable[..., Any] | ModuleType | str | os.PathLike[str] | object
"""Any other object is a lifespan, or has methods that are marked."""

_Marked: TypeAlias = tuple[Callable[..., Any], Mark]


def listed(sources: Iterable[Source] | Source) -> list[Source]:
    """One source stands for a list of one."""
    if isinstance(sources, Iterable) and not (is_name(sources) or callable(sources) or any(_skills(sources))):
        return list(sources)
    return [sources]


def is_name(source: Source) -> bool:
    """Whether it names a file or a module, so that another process can load it."""
    return isinstance(source, str | os.PathLike)


def load(sources: Iterable[Source] | Source) -> SkillSet:
    """Of a module or an object, what is marked. A function that is given itself needs no mark.

    Raises `SkillError`.
    """
    given: list[Any] = listed(sources)
    names = [os.fspath(each) for each in given if is_name(each)]
    modules = iter(imported(names))
    roots = [next(modules) if is_name(each) else each for each in given]
    found: dict[str, list[Found]] = {}
    for source, root in zip(given, roots, strict=True):
        own = _in_module(root) if isinstance(root, ModuleType) else list(_skills(root))
        if not own and callable(root):
            own = [(root, Mark(own_name(root)))]
        if not own and not _lifespans([root]):
            raise SkillError(f"{source} has no skills: {_remedy(root)}")
        for function, mark in own:
            if all(function != other.function for other in found.setdefault(mark.name, [])):
                found[mark.name].append(Found(function, mark, root if isinstance(root, ModuleType) else None))
    look_again()
    skills = SkillSet([each for namesakes in found.values() for each in namesakes])
    for skill in skills.values():
        roots += [each.__self__ for each in skill.signature.layers if isinstance(each, MethodType)]
        roots += [*skill.signature.layers, sys.modules.get(skill.module)]
    skills.lifespans = _lifespans(roots)
    return skills


def _in_module(module: ModuleType) -> list[_Marked]:
    values = list(vars(module).values())
    found = [each for value in values for each in _skills(value)]
    held = {mark.name for _, mark in found}  # Perhaps inside a decorator, which must not be bypassed.
    found += [
        each for value in vars(module).get(UNNAMED, ()) for each in _skills(value) if each[1].name not in held
    ]
    return found


def _skills(value: Any) -> Iterator[_Marked]:
    """The value if it is marked, and its methods that are. It runs none of the value's code."""
    is_class = issubclass(type(value), type)
    members = _members(value if is_class else type(value))
    of_class = members.get(MARK) if "__call__" in members else None
    if is_class and MARK in vars(value) and of_class is None:
        yield value, vars(value)[MARK]
    if not is_class and (mark := mark_of(value) or of_class):
        yield value, mark
    for name, member in members.items():
        needs_instance = type(member) not in (staticmethod, classmethod)
        if needs_instance and is_class:
            continue
        if mark := mark_of(member if needs_instance else member.__func__):
            named = mark._replace(name=type(value).__name__) if mark.name == "__call__" else mark
            yield getattr(value, name), named


def _members(cls: type) -> dict[str, Any]:
    if cls in (FunctionType, ModuleType):
        return {}
    return {name: each for base in reversed(cls.__mro__[:-1]) for name, each in vars(base).items()}


def _remedy(source: object) -> str:
    if not isinstance(source, ModuleType):
        return "give a file, a module, a function, or an object with methods marked @cellmesh.skill"
    for value in vars(source).values():
        if issubclass(type(value), type) and (MARK in vars(value) or any(map(mark_of, vars(value).values()))):
            return f"make an instance of {value.__name__} at the top level of the module"
    return "mark its functions with @cellmesh.skill"


def _lifespans(roots: list[Any]) -> list[Lifespan[Any]]:
    """Those in these modules and objects, and in the user's modules that they import, oldest first."""
    found: dict[object, Lifespan[Any]] = {}
    pending = list(reversed(roots))
    packages = {each.__name__.partition(".")[0] for each in roots if isinstance(each, ModuleType)}
    seen: set[int] = set()

    def is_users(module: ModuleType) -> bool:
        names = object.__getattribute__(module, "__dict__")  # This does not wake a lazy module.
        package = str(names.get("__name__")).partition(".")[0]
        is_ours = package == "cellmesh" or package in sys.stdlib_module_names
        return not is_ours and (package in packages or not is_library(names.get("__file__") or ""))

    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        cls = type(value)
        if cls is Lifespan:
            found.setdefault(value.function, value)
        elif issubclass(cls, ModuleType):
            pending += reversed(vars(value).values()) if is_users(value) else ()
        elif cls is FunctionType or issubclass(cls, type):
            pending.append(sys.modules.get(getattr(value, "__module__", "")))
        else:
            bound = (each.__get__(value) for each in _members(cls).values() if type(each) is Lifespan)
            found |= {each.function: each for each in bound}
            pending.append(cls)
    return sorted(found.values(), key=lambda each: each.order)
