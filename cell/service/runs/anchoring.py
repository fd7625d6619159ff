"""Anchors for one bundle. Where the latest checkpoint lacks a run, the ledger is first brought up to date."""

import asyncio
import logging

from cellmesh.cell.home.key_files import HomeError
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.ledger.dating import DatingTree
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.store.contract import StoreError

WAIT_SECONDS = 5.0
"""For a checkpoint. A serving cell that does not lead the ledger signs within about three."""

log = logging.getLogger("cellmesh")


class Anchoring:
    def __init__(self, storage: Storage, *, may_wait: bool) -> None:
        self._storage, self._may_wait = storage, may_wait
        self._tree: DatingTree | None = None

    async def anchor(self, run: str, first: bytes, last: bytes) -> Anchor | None:
        """As a `Tree`'s. After one wait in vain it waits no more."""
        self._tree = self._tree or await DatingTree.open(self._storage)
        anchor = None if self._tree is None else await self._tree.anchor(run, first, last)
        if anchor is None and self._may_wait:
            if (obstacle := await self._catch_up()) is not None:
                log.warning("run %s is exported with no anchor in the ledger: %s", run, obstacle)
            elif self._tree is not None:
                anchor = await self._tree.anchor(run, first, last)
            self._may_wait = anchor is not None
        return anchor

    async def _catch_up(self) -> str | None:
        """Gives what has kept it from a new checkpoint. The bundle is of use without one."""
        storage = self._storage
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                key = storage.ledger_key()
                if key is None and not await sequencer.is_served(storage):
                    return "neither this home nor a serving cell has the ledger's key"
                # Tiles stay, since this process may have a blob store that the cells do not.
                self._tree = DatingTree(storage, await sequencer.checkpoint(storage, key))
        except TimeoutError:
            return f"no checkpoint has covered it within {WAIT_SECONDS:g} s"
        except (StoreError, Malformed, Untrusted, HomeError) as error:
            return str(error)
        return None
