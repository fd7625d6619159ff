"""TLS files that are replaced under a running process, as by cert-manager."""

import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from ssl import SSLContext

T = TypeVar("T")

log = logging.getLogger("cellmesh")


def versions(files: Iterable[str | os.PathLike[str]]) -> list[tuple[int, int, int]]:
    """Changes when a file is written, replaced or removed, also behind a link."""
    found = []
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            found.append((status.st_ino, status.st_size, status.st_ctime_ns))
    return found


class Renewable(Generic[T]):
    """What `load` makes of some files. It raises `fault` for those that it cannot use."""

    def __init__(self, files: Iterable[str | None], load: Callable[[], T], fault: type[Exception]) -> None:
        self._files, self._load, self._fault = [file for file in files if file], load, fault
        self._read = versions(self._files)
        self._value = load()

    def latest(self) -> T:
        """The same object until the files change. A pair that is half replaced leaves the old one in use."""
        if (found := versions(self._files)) != self._read:
            self._read = found
            try:
                self._value = self._load()
            except self._fault as error:
                log.warning("the earlier TLS files stay in use: %s", error)
        return self._value


def authority(file: str | None) -> Renewable["SSLContext | None"]:
    """What a client believes. None stands for the system's authorities. Raises `OSError`."""
    from ssl import create_default_context

    return Renewable([file], lambda: create_default_context(cafile=file) if file else None, OSError)
