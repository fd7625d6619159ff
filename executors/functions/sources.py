"""The digest of a skill: its module and the user's modules that it imports, as this process loaded them.

A file's hash counts only if the file is what was loaded. A worker knows that, since it compiles the bytes
that it hashes. Any other process compares the file with its module, and otherwise hashes what is in memory.
"""

from __future__ import annotations

import hashlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from cellmesh.dsl.code import MAX_NAME, Code
from cellmesh.executors.functions import marks
from cellmesh.executors.functions.failures import is_library
from cellmesh.executors.functions.modules import imports, module_file

_PLAIN = (str, bytes, int, float, bool, type(None))

compiled: dict[str, bytes] = {}
"""In a worker, by file, the source of each module that it has compiled."""
pinned: dict[str, bytes] = {}
"""By file, the source that a worker compiles in place of what the file has now."""
places: dict[str, str] = {}
"""By module, the file in which the first worker found it."""
in_worker = Event()


class _Part(NamedTuple):
    name: str
    """Its path below the folder from which it is imported."""
    digest: str
    imported: frozenset[str]
    spec: object = None
    """Of the module, which gets a new one when it is reloaded."""


_parts: dict[tuple[str, Path], _Part] = {}


def module_files() -> dict[str, str]:
    """By module, the files that are pinned."""
    files: dict[str, object] = {name: str(file) for name, file in _parts}
    for name, module in list(sys.modules.items()):  # Not aliases, which the user's code will set again.
        files[name] = _names(module).get("__file__") if _names(module).get("__name__") == name else None
    return {name: file for name, file in files.items() if isinstance(file, str) and file in pinned}


def look_again() -> None:
    """Before some skills are identified, which then share the work on their common modules."""
    for each in _covered, _located:
        each.cache_clear()


def identify(layers: Sequence[Any], found_in: ModuleType | None) -> tuple[Code, dict[str, str]]:
    """Of a function inside its wrappers, outermost first. Also gives the hash of each file, by its name."""
    *wrappers, home = map(_home, layers)
    files = _covered(frozenset([home, *([found_in.__name__] if found_in else [])]), frozenset(wrappers))
    if _file(home) is None:  # As in a notebook.
        files = {f"<{home}>": _in_memory(sys.modules.get(home), layers)} | files
    listing = "".join(f"{digest}  {name}\n" for name, digest in files.items())
    return Code(_hashed(os.fsencode(listing)), _version(home.partition(".")[0])), files


@cache
def _covered(own: frozenset[str], wrappers: frozenset[str]) -> dict[str, str]:
    packages = frozenset(name.partition(".")[0] for name in own)
    pending, seen, files = {*own, *wrappers}, set[str](), {}
    while pending:
        seen.add(name := pending.pop())
        if part := _located(name, name.partition(".")[0] in packages):
            files[part.name] = part.digest
            pending |= (part.imported | {name.rpartition(".")[0]}) - seen
    return dict(sorted(files.items()))


@cache
def _located(name: str, also_installed: bool) -> _Part | None:
    file = _file(name)
    return _part(name, file) if file and (also_installed or not is_library(str(file))) else None


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _home(layer: Any) -> str:
    """The module that defines it. A wrapper's `__module__` is that of what it wraps."""
    if isinstance(layer, MethodType):
        layer = layer.__self__ if isinstance(layer.__self__, type) else type(layer.__self__)
    if isinstance(layer, FunctionType):
        return str(layer.__globals__.get("__name__"))
    return str(getattr(layer, "__module__", None))


def _names(module: object) -> dict[str, Any]:
    """It does not wake a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _file(name: str) -> Path | None:
    """Of a module, whether or not it has been imported. It imports nothing."""
    if name in sys.modules:
        file = _names(sys.modules[name]).get("__file__")
        return Path(file) if isinstance(file, str) and not file.startswith("<") else None
    if name in places:
        return Path(places[name])
    top, _, rest = name.partition(".")
    with suppress(ImportError, ValueError):
        if spec := find_spec(top):
            if not rest:
                return Path(spec.origin) if spec.has_location and spec.origin else None
            folders = spec.submodule_search_locations or ()
            return next(filter(None, (module_file(Path(each), rest) for each in folders)), None)
    return None


def _part(name: str, file: Path) -> _Part:
    module = sys.modules.get(name)
    spec = _names(module).get("__spec__", module)
    if module is not None and (known := _parts.get((name, file))) and known.spec is spec:
        return known
    path, source = str(file), b""
    with suppress(OSError):
        source = compiled[path] if path in compiled else pinned[path] if path in pinned else file.read_bytes()
        if in_worker.is_set() and file.suffix == ".py":
            pinned[path] = source
    if module is None or path in compiled or file.suffix != ".py" or _is_loaded(source, path, module):
        digest = _hashed(source)
    else:
        digest = _in_memory(module)
    package = name.split(".")[: None if file.stem == "__init__" else -1]
    imported = (
        ".".join([*package[: len(package) + 1 - level], each]) if level else each
        for level, each in (imports(source) if file.suffix == ".py" else ())
    )
    names = frozenset(each.removesuffix(".__init__") for each in imported)
    part = _parts[name, file] = _Part("/".join([*package, file.name]), digest, names, spec)
    return part


def _is_loaded(source: bytes, file: str, module: ModuleType) -> bool:
    try:
        changed = os.stat(file).st_ctime
        with warnings.catch_warnings(action="ignore"):
            code = compile(source, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return False
    if (executed := _names(module).get(marks.EXECUTED)) is not None:
        return bool(code == executed)
    # Only its functions can be compared, so the file must also be older than any skill of this process.
    codes = set(_nested(code))
    own = (each.__code__ for each in _functions(module) if each.__code__.co_filename == file)
    return changed < marks.SINCE and all(each in codes for each in own)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _functions(module: ModuleType | None) -> Iterator[FunctionType]:
    """Those that it defines, also in classes and behind decorators."""
    names = _names(module)
    pending, seen = list(names.values()), set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), type):
            pending += vars(value).values() if vars(value).get("__module__") == names["__name__"] else ()
        elif type(value) in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif type(value) is FunctionType:
            pending.append(vars(value).get("__wrapped__"))
            if value.__globals__ is names:
                yield value


def _in_memory(module: ModuleType | None, layers: Iterable[Any] = ()) -> str:
    """A hash of bytecode and constants. It differs between versions of Python, and is that of no file."""
    names = _names(module)
    functions = {*_functions(module), *(each for each in layers if type(each) is FunctionType)}
    facts = [_plain((each.__code__, each.__defaults__, each.__kwdefaults__)) for each in functions]
    facts += [_plain((name, value)) for name, value in list(names.items()) if name.isupper()]
    facts += [_plain(names.get(marks.EXECUTED)), *map(marks.own_name, layers)]
    return _hashed(ascii(sorted(facts)).encode())


def _plain(value: Any, depth: int = 32) -> str:
    kind = type(value)
    if kind is CodeType:
        value, kind = (value.co_qualname, value.co_code, value.co_names, value.co_consts), tuple
    if depth and kind in (tuple, frozenset, dict):
        items = [_plain(each, depth - 1) for each in (list(value.items()) if kind is dict else value)]
        return f"({','.join(sorted(items) if kind is frozenset else items)})"
    return hex(value) if kind is int else repr(value) if kind in _PLAIN else kind.__name__


def _version(package: str) -> str | None:
    names = _names(sys.modules.get(package))
    version, installed = names.get("__version__"), is_library(names.get("__file__") or "")
    if not isinstance(version, str) and (installed or "__path__" in names):
        version = _installed_version(package, installed)
    return (
        version
        if isinstance(version, str) and version.isprintable() and 0 < len(version) <= MAX_NAME
        else None
    )


@cache
def _installed_version(package: str, search: bool) -> str | None:
    """To `search` for a distribution of another name is slow."""
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    owners = set(metadata.packages_distributions().get(package, ())) if search else set()
    return metadata.version(owners.pop()) if len(owners) == 1 else None
