"""The seals and admin records that the ledger had at the latest revocation.

A run that a revoked key signed counts only by its place in the ledger, and a restore from an earlier backup
loses that place. The root's home keeps it, so that `recover` can tell such a run from a later forgery.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import explained
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.lifecycle.archive_recovery import ADMIN_LEAF, Seal
from cellmesh.journal.ledger import LeafKind, read_leaf


async def keep(home: Home, tree: Tree) -> None:
    place, draft = 0, _file(home).with_suffix(".next")
    with explained(f"cannot write {draft}"):
        draft.parent.mkdir(exist_ok=True)
        with draft.open("w", encoding="utf-8") as file:
            async for leaves in tree.leaves():
                for leaf in map(read_leaf, leaves):
                    if leaf.kind in (LeafKind.SEAL, LeafKind.ADMIN) and leaf.entry is not None:
                        file.write(f"{leaf.run or ADMIN_LEAF} {place} {leaf.entry.hex()}\n")
                    place += 1
        draft.replace(_file(home))


def kept(home: Home) -> Iterator[Seal]:
    """A damaged line vouches for nothing."""
    with suppress(FileNotFoundError), _file(home).open(encoding="utf-8", errors="replace") as file:
        for line in file:
            with suppress(ValueError):
                run, place, entry = line.split()
                yield Seal(run, int(place), bytes.fromhex(entry))


def _file(home: Home) -> Path:
    return home.records_folder / "seals.txt"
