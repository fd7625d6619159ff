"""Every worker of a cell runs the source that the first one read, whatever has become of the files since."""

import linecache
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType
from typing import Any

from msgspec import Struct

from cellmesh.executors.functions.descriptions import SkillError
from cellmesh.executors.functions.failures import is_library
from cellmesh.executors.functions.hosting import SkillSet
from cellmesh.executors.functions.loading import load
from cellmesh.executors.functions.modules import import_as, located, parsed
from cellmesh.executors.functions.sources import compiled, in_worker, module_files, pinned, places

MAX_SOURCE_BYTES = 64 * 2**20


class Program(Struct, frozen=True):
    """What a worker loaded. Names are bytes, since that of a file need not be text."""

    path: list[bytes]
    roots: list[bytes]
    """The module of each name that the user gave."""
    files: dict[bytes, bytes]
    """By module."""
    sources: dict[bytes, bytes]
    """By file."""
    imports: dict[bytes, list[tuple[int, str]]] = {}
    """By file, so that no later worker parses it."""


class Loader:
    """For a process of our own, whose imports it changes."""

    def __init__(self, names: Sequence[str], earlier: Program | None) -> None:
        self._names, self._earlier = names, earlier

    def load(self) -> SkillSet:
        """Raises `SkillError`."""
        track_imports()
        if (earlier := self._earlier) is None:
            self._roots = [os.fsencode(each.module) for each in located(self._names)]
            self._path = [os.fsencode(each) for each in sys.path]
            return load(self._names)
        sys.path[:] = map(os.fsdecode, earlier.path)
        _pin(earlier)
        return load(list(map(import_as, self._names, map(os.fsdecode, earlier.roots))))

    def read(self) -> Program | None:
        """All that it has read from the files, unless it was given a program. Raises `SkillError`."""
        if self._earlier is not None:
            return None
        pinned.update(compiled)
        if sum(map(len, pinned.values())) > MAX_SOURCE_BYTES:
            raise SkillError(
                f"the skills and the modules of your own that they import have over {MAX_SOURCE_BYTES >> 20} "
                "MiB of source: move data out of them, or install some as a library"
            )
        files = {os.fsencode(name): os.fsencode(file) for name, file in module_files().items()}
        sources = {os.fsencode(file): source for file, source in pinned.items()}
        imports = {file: parsed[source] for file, source in sources.items() if source in parsed}
        _pin(program := Program(self._path, self._roots, files, sources, imports))
        return program


def _pin(program: Program) -> None:
    """Imports take this source from now on, also in the children that `multiprocessing` spawns."""
    from multiprocessing import spawn

    pinned.update({os.fsdecode(file): source for file, source in program.sources.items()})
    places.update({os.fsdecode(name): os.fsdecode(file) for name, file in program.files.items()})
    parsed.update({program.sources[file]: each for file, each in program.imports.items()})
    usual = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        # A child unpickles this first. It may need our path to import this module.
        calls = [_Call(spawn.prepare, {"sys_path": sys.path}), _Call(track_imports), _Call(_pin, program)]
        return usual(name) | {"cellmesh": calls}

    spawn.get_preparation_data = get_preparation_data


class _Call:
    """The process that unpickles it makes the call."""

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Modules:
    """Finds a module where it was, although its file may be gone or hidden by another."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in places:
            return None
        file, usual = places[name], PathFinder.find_spec(name, path)
        # The usual one has the loader of a path hook, such as beartype's.
        return usual if usual and usual.origin == file else spec_from_file_location(name, file)


class _Namespaces:
    """Stands in for a package with no `__init__.py` whose folder is gone."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_known = any(each.startswith(f"{name}.") for each in places)
        return ModuleSpec(name, None, is_package=True) if is_known else None


def track_imports() -> None:
    """A module that a skill imports late is then the one that its digest covers."""
    in_worker.set()
    sys.meta_path[:] = [_Modules(), *sys.meta_path, _Namespaces()]
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        file = loader.path
        if file not in pinned and is_library(file):
            return usual(loader, fullname)
        source = compiled[file] = pinned[file] if file in pinned else loader.get_data(file)
        # For tracebacks and `inspect`. With no time of change, the entry is never read again.
        with suppress(SyntaxError, UnicodeError):  # The compiler allows any bytes in a comment.
            lines = [f"{line}\n" for line in decode_source(source).removesuffix("\n").split("\n")]
            linecache.cache[file] = len(source), None, lines, file
        return loader.source_to_code(source, file)  # Which an import hook may have replaced.

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
