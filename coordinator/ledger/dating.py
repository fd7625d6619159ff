"""Choosing the statements that prove when a run ended, for the anchor in its bundle."""

from functools import partial

from msgspec.structs import replace

from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.runs import attestations
from cellmesh.journal import entries
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.attestations import MAX_STATEMENTS, Statement, statements_of
from cellmesh.journal.records import Kind

MAX_SEARCHED = 64
"""Attestations in which a party's first statement on a seal is sought. After those, its latest serves."""


class DatingTree(Tree):
    """A whole export has every attestation instead."""

    async def anchor(self, run: str, first: bytes, last: bytes) -> Anchor | None:
        anchor, storage = await super().anchor(run, first, last), self.storage
        if anchor is None or (seal := entries.decode(last)).kind is not Kind.SEAL:
            return anchor
        if (latest := await storage.store.get(attestations.LATEST)) is None:
            return anchor
        covering = partial(self._covering, anchor.index)
        newest, earliest, searched = await covering(latest.value), dict[str, Statement](), 0
        async for address in attestations.between(storage, anchor.index + 1, self.latest.size):
            earliest = await covering(address) | earliest
            if newest.keys() <= earliest.keys() or (searched := searched + 1) == MAX_SEARCHED:
                break
        chosen = list((newest | earliest).values())[:MAX_STATEMENTS]
        before = tuple([(each, await self.inclusion(anchor.index, each.size)) for each in chosen])
        after = None if seal.after is None else await attestations.get(storage, seal.after)
        return replace(anchor, after=after, before=before or None)

    async def _covering(self, index: int, address: bytes) -> dict[str, Statement]:
        data = await attestations.get(self.storage, address)
        found = statements_of(data) if data else ()
        return {each.source: each for each in found if index < each.size <= self.latest.size}
