"""The seals and admin records that the ledger had at the latest revocation.

A run that a revoked key signed counts only by its place in the ledger, and a restore from an earlier backup
loses that place. The root's home keeps it, so that a recovery can tell such a run from a later forgery. For
other homes the blob store has the same lines in parts, each followed by the root's signature.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from cellmesh.cell.home.folder import Home
from cellmesh.cell.home.key_files import explained
from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.coordinator.lifecycle import admin_copies
from cellmesh.coordinator.lifecycle.archive_recovery import ADMIN_LEAF, Seal
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.keys import Label, signed_by
from cellmesh.journal.ledger import LeafKind, read_leaf
from cellmesh.journal.store.contract import StoreError

LINES_PER_PART = 50_000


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


async def share(home: Home, storage: Storage) -> None:
    """Put the list that is kept in the blob store, in place of an earlier one."""
    key, folder, blobs = home.root_key("sign the list of seals"), _folder(storage), storage.blobs
    stale, number = {name async for name in blobs.direct.names(folder)}, 0
    with explained(f"cannot read {_file(home)}"):
        file = _file(home).open("rb")
    with file:
        while lines := b"".join(islice(file, LINES_PER_PART)):
            name, number = f"{folder}/{number}", number + 1
            await blobs.deposit(name, lines + key.sign(Label.SEALS, _body(name, lines)))
            stale.discard(name)
    for name in stale:
        await blobs.delete(name)


async def shared(storage: Storage, refused: dict[str, str]) -> list[Seal]:
    """A part that no standing root has signed vouches for nothing, and is added to `refused`."""
    trust, found = storage.trust, list[Seal]()
    roots = [root.public for root in trust.roots if not trust.is_revoked(root.public)]
    async for name in storage.blobs.direct.names(_folder(storage)):
        data = await storage.blobs.get(name) or b""
        lines, signature = data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:]
        if any(signed_by(root, Label.SEALS, _body(name, lines), signature) for root in roots):
            found += _parsed(lines.decode(errors="replace").splitlines())
        else:
            refused[name] = (
                "the root has not signed this list of seals: check that root.pub is current. If runs are "
                "left out, run `cellmesh recover` in the root's home. Then repeat the `revoke`"
            )
    return found


async def is_shared(home: Home, storage: Storage) -> bool:
    """Whether the home has a list, and the blob store has the same one with a standing root's signature."""
    refused: dict[str, str] = {}
    with suppress(StoreError):
        return _file(home).exists() and {*await shared(storage, refused)} == {*kept(home)} and not refused
    return False


def kept(home: Home) -> Iterator[Seal]:
    with suppress(FileNotFoundError), _file(home).open(encoding="utf-8", errors="replace") as file:
        yield from _parsed(file)


def _parsed(lines: Iterable[str]) -> Iterator[Seal]:
    """A damaged line vouches for nothing."""
    for line in lines:
        with suppress(ValueError):
            run, place, entry = line.split()
            yield Seal(run, int(place), bytes.fromhex(entry))


def _body(name: str, lines: bytes) -> bytes:
    """The name has the store's id, so that the list of another ledger does not count."""
    return f"{name}\n".encode() + lines


def _folder(storage: Storage) -> str:
    return f"{admin_copies.FOLDER}/{storage.id}/seals"


def _file(home: Home) -> Path:
    return home.records_folder / "seals.txt"
