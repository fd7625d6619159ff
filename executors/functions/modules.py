"""Importing files of skills under their real module names, and refusing names that clash."""

import ast
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from cellmesh.executors.functions.descriptions import SkillError
from cellmesh.executors.functions.failures import is_library, summary

parsed: dict[bytes, list[tuple[int, str]]] = {}
"""By source, what `imports` gives. To parse a file takes longer than to compile it."""


class _Target(NamedTuple):
    given: str
    module: str
    root: Path
    """The folder from which it is imported."""
    file: Path | None = None
    """None if it was given by its module's name."""


def located(names: Sequence[str]) -> list[_Target]:
    """Makes each file importable, and gives its module's name. Raises `SkillError`."""
    targets = [_target(name) for name in names]
    folders = [each.root for each in targets] + [each.file.parent for each in targets if each.file]
    for folder in [*folders, Path.cwd()] if targets else ():
        _make_importable(folder)
    importlib.invalidate_caches()
    return [each if each.file is None else _freely_named(each, each.file) for each in targets]


def imported(names: Sequence[str]) -> list[ModuleType]:
    """The module of each file or module name. Raises `SkillError`."""
    targets = located(names)
    for target in targets:
        if target.file is not None:
            _refuse_hidden_neighbours(target, target.file)
    modules = [import_as(target.given, target.module, target.file) for target in targets]
    for target, module in zip(targets, modules, strict=True):
        file = getattr(module, "__file__", None)
        if target.file is None and file and not is_library(file):
            _refuse_hidden_neighbours(target, Path(file))
    return modules


def _target(name: str) -> _Target:
    if not name.endswith(".py") and os.sep not in name:
        return _Target(name, name, Path.cwd())
    given = Path(name).expanduser().absolute()
    if given.is_dir():
        given /= "__init__.py"
    # The file itself may be a link, as in a mounted ConfigMap, whose neighbours are links beside it.
    file = given.parent.resolve() / given.name
    if not file.is_file():
        raise SkillError(f"there is no skills file {name}")
    if file.suffix != ".py" or "." in file.stem:
        raise SkillError(f"cannot load the skills in {name}: its name must end in .py, and have no other dot")
    root = file.parent
    # A relative import shows a package that has no `__init__.py`.
    for _ in range(max((level for level, _ in _imports(file)), default=0)):
        root = root.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    return _Target(name, ".".join(parts).removesuffix(".__init__"), root, file)


def _make_importable(folder: Path) -> None:
    """Behind every library, so that a neighbour named `queue.py` cannot replace one that we import later.

    An editable install puts our checkout on the path, and the user's `journal` must come before its.
    """
    if str(folder) not in sys.path:
        checkout = str(Path(__file__).parents[3])
        sys.path.insert(sys.path.index(checkout) if checkout in sys.path else len(sys.path), str(folder))


def import_as(given: str, module: str, file: Path | None = None) -> ModuleType:
    try:
        main = sys.modules.get("__main__")
        if main and file and _is_same(getattr(main, "__file__", None), file):
            return main  # To import the program again would run it again.
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        cause = summary(error, module.partition(".")[0])
        raise SkillError(f"cannot load the skills in {given}: {cause}") from error


def _freely_named(target: _Target, file: Path) -> _Target:
    """If `steps` is taken, billing/steps.py is still `billing.steps` from the working folder."""
    name = target.module.partition(".")[0]
    own = target.root / file.relative_to(target.root).parts[0]
    if (other := _rival(name, own)) is None:
        return target
    folders = file.parent.relative_to(Path.cwd()).parts if file.is_relative_to(Path.cwd()) else ()
    is_free = folders and "." not in "".join(folders) and _rival(folders[0], Path(folders[0])) is None
    if own == file and is_free:
        return target._replace(module=".".join([*folders, name]))
    raise SkillError(
        f"cannot load the skills in {target.given}: the module name {name!r} is taken by {other}. "
        f"Rename {own.name}, or put it in a package (a folder with an __init__.py) of another name"
    )


def _refuse_hidden_neighbours(target: _Target, file: Path) -> None:
    """Follows the imports of the user's own files, also those in functions, which have not run yet."""
    pending, seen = [file], {file}
    while pending:
        importer = pending.pop()
        for level, name in _imports(importer):
            top = name.partition(".")[0]
            nearest = target.root if module_file(target.root, top) else file.parent
            for folder in importer.parents[level - 1 : level] if level else [nearest]:
                own = module_file(folder, top)
                other = None if level or own is None or own == importer else _rival(top, own)
                # Inside a package, `import json` means the library even beside a json.py.
                if other and (folder == target.root or not _is_installed(other)):
                    raise SkillError(
                        f"{importer} imports {top!r}, which would be {other} and not {own}. Rename one, or "
                        f"make its folder a package (add an __init__.py) and write `from . import {top}`"
                    )
                found = {own, module_file(folder, name)} - seen if other is None else set()
                pending += filter(None, found)
                seen.update(filter(None, found))


def module_file(folder: Path, name: str) -> Path | None:
    path = folder.joinpath(*name.split("."))
    return next((each for each in (path / "__init__.py", Path(f"{path}.py")) if each.is_file()), None)


def _rival(name: str, own: Path) -> str | None:
    """What `import name` gives, if that is not this file or folder."""
    try:
        spec = find_spec(name)
    except ValueError:  # It is loaded, and does not say from where.
        return getattr(sys.modules[name], "__file__", None) or "built-in"
    if spec is None:
        return None
    places = [spec.origin, *(spec.submodule_search_locations or ())]
    return None if any(_is_same(place, own) for place in places) else next(filter(None, places))


def _is_installed(place: str) -> bool:
    return not os.path.isabs(place) or is_library(place)


def _is_same(place: str | None, own: Path) -> bool:
    with suppress(OSError):
        return place is not None and own.samefile(place)
    return False


def _imports(file: Path) -> Sequence[tuple[int, str]]:
    try:
        return imports(file.read_bytes())
    except OSError:  # Importing it will say so.
        return ()


def imports(source: bytes) -> Sequence[tuple[int, str]]:
    """The modules that a file may import, each with its number of leading dots."""
    if source in parsed:
        return parsed[source]
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ()
    found: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found += ((node.level, prefix + alias.name) for alias in node.names)
            found.append((node.level, node.module or "__init__"))
    return parsed.setdefault(source, found)
