"""Following a set of files that may be replaced under a running process."""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from cellmesh.cell.home.key_files import HomeError
from cellmesh.coordinator.runs.background import until_next_poll
from cellmesh.executors.effects.config import SecretError
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.store.contract import StoreError
from cellmesh.journal.store.renewable import versions

LOOK_SECONDS = 1.0

T = TypeVar("T")

log = logging.getLogger("cellmesh")


async def follow(
    what: str,
    files: Sequence[os.PathLike[str]],
    read: Callable[[], T],
    take: Callable[[T], Awaitable[None]],
) -> None:
    """Until cancelled, give `take` what `read` makes of the files, at first and after each change.

    They must have stayed the same from one look to the next, since they may arrive one by one or in pieces.
    A set that either function refuses is tried at every look, since time or the mesh may make it good.
    """
    taken = seen = cause = told = None
    while True:
        await until_next_poll(LOOK_SECONDS)
        before, seen = seen, versions(files)
        if seen != before or seen == taken:
            cause = told = None
            continue
        try:
            found = read()
            if versions(files) == seen:
                await take(found)
                taken = seen
        except (HomeError, SecretError, Untrusted, StoreError) as error:
            if str(error) == cause != told:  # At its second try: a new root.pub may come with it.
                log.warning("the change of %s is not taken up: %s", what, told := cause)
            cause = str(error)
