"""Finding the skills that a user names: functions, modules, files and module names."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, cast

from cellmesh.executors.effects.skills import MARK

Source: TypeAlias = Callable[..., Any] | ModuleType | str | os.PathLike[str]


class SkillError(Exception):
    """Skills that cannot be loaded."""


def gather(sources: Iterable[Source] | Source) -> dict[str, Callable[..., Any]]:
    """Of a module, the functions marked with `@skill`. A function that is given itself needs no mark."""
    skills: dict[str, Callable[..., Any]] = {}
    one = isinstance(sources, str | os.PathLike | ModuleType) or callable(sources)
    for source in cast(Iterable[Source], [sources] if one else sources):
        for function in [source] if callable(source) else _marked(source):
            name = getattr(function, MARK, None) or getattr(function, "__name__", None)
            if name is None:
                raise SkillError(f"{function!r} has no name: give it one with cellmesh.skill(name=...)")
            if skills.setdefault(name, function) != function:
                raise SkillError(f"two skills are named {name!r}: rename one with @cellmesh.skill(name=...)")
    return skills


def _marked(source: ModuleType | str | os.PathLike[str]) -> list[Callable[..., Any]]:
    module = source if isinstance(source, ModuleType) else _imported(os.fspath(source))
    found = [value for value in vars(module).values() if MARK in getattr(value, "__dict__", ())]
    if not found:
        raise SkillError(f"{source} has no skills: mark its functions with @cellmesh.skill")
    return found


def _imported(name: str) -> ModuleType:
    path = Path(name).expanduser().resolve()
    is_file = name.endswith(".py") or os.sep in name
    if is_file and not path.is_file():
        raise SkillError(f"there is no skills file {name}")
    _make_importable(path.parent if is_file else Path.cwd())
    try:
        return _from_file(path) if is_file else importlib.import_module(name)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise SkillError(
            f"cannot load the skills in {name}: {type(error).__name__}: {error}{place}"
        ) from error


def _make_importable(folder: Path) -> None:
    """Behind every library, so that a neighbour named `queue.py` cannot replace one that we import later.

    An editable install puts our checkout on the path, and the user's `journal` must come before its.
    """
    if str(folder) not in sys.path:
        checkout = str(Path(__file__).parents[3])
        sys.path.insert(sys.path.index(checkout) if checkout in sys.path else len(sys.path), str(folder))


def _from_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that its neighbours import the same module."""
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is not None and found.origin == str(path):
        return importlib.import_module(path.stem)
    name = f"skills:{path}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ImportError("it is not a .py file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
