"""Every worker of a cell runs the source that the first one read, whatever has become of the files since."""

import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType

from msgspec import Struct

from cellmesh.executors.functions.descriptions import SkillError
from cellmesh.executors.functions.failures import is_library
from cellmesh.executors.functions.hosting import SkillSet
from cellmesh.executors.functions.loading import load
from cellmesh.executors.functions.modules import import_as, located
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
        pinned.update({os.fsdecode(file): source for file, source in earlier.sources.items()})
        places.update({os.fsdecode(name): os.fsdecode(file) for name, file in earlier.files.items()})
        sys.path[:] = map(os.fsdecode, earlier.path)
        sys.meta_path.insert(0, _Finder())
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
        return Program(self._path, self._roots, files, sources)


class _Finder:
    """Finds a module where it was, although its file may be gone or hidden by another."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, places[name]) if name in places else None


def track_imports() -> None:
    """A module that a skill imports late is then the one that its digest covers."""
    in_worker.set()
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        file = loader.path
        if file not in pinned and is_library(file):
            return usual(loader, fullname)
        source = compiled[file] = pinned[file] if file in pinned else loader.get_data(file)
        code = compile(source, file, "exec", dont_inherit=True)
        # For tracebacks and `inspect`. With no time of change, the entry is never read again.
        lines = [f"{line}\n" for line in decode_source(source).removesuffix("\n").split("\n")]
        linecache.cache[file] = len(source), None, lines, file
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]
