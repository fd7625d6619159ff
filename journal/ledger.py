"""A Merkle tree over a mesh's starts, seals, removals and admin records, hashed as RFC 9162 says."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Self, TypeAlias

from msgspec import Struct

from cellmesh.journal.encoding import HASH_SIZE, Count, Hash, decode, digest, encode, encode_ordered
from cellmesh.journal.records import Kind

VERSION = 1
EMPTY_ROOT = digest(b"")

Position: TypeAlias = tuple[int, int]
"""(level, index): the full subtree over 2**level leaves that begins at leaf index * 2**level."""

Subtrees: TypeAlias = Callable[[Position], bytes]
"""Gives the stored hashes that `Frontier.append` returned. They never change."""


class LeafKind(StrEnum):
    START = "start"
    SEAL = "seal"
    REMOVAL = "removal"
    ADMIN = "admin"


class Leaf(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    v: int
    kind: LeafKind
    run: str = ""
    entry: Hash | None = None
    """The hash of the start, the seal or the admin record."""
    time: Count = 0
    """This and the rest are of a removal. Format 1 had only the time."""
    tenant: str | None = None
    workflow: str | None = None
    ended: Count | None = None
    policy: str | None = None
    """The id of the latest admin record of the retention policy that the removal followed."""


def read_leaf(data: bytes) -> Leaf:
    """Raises `Malformed`."""
    return decode(data, Leaf, version=VERSION)


def removal_leaf(
    run: str, time: int, tenant: str, workflow: str, ended: int | None, policy: str | None
) -> bytes:
    """What the ledger holds for a run that retention has deleted."""
    facts = {"time": time, "tenant": tenant, "workflow": workflow, "ended": ended, "policy": policy}
    return encode({"v": VERSION, "run": run, "kind": str(LeafKind.REMOVAL), **facts})


def admin_leaf(record_hash: bytes) -> bytes:
    return encode({"v": VERSION, "kind": str(LeafKind.ADMIN), "entry": record_hash})


def leaf(run: str, kind: Kind, entry_hash: bytes) -> bytes:
    """What the ledger holds for a run's start or seal."""
    return encode_ordered({"v": VERSION, "run": run, "kind": str(kind), "entry": entry_hash})


def leaf_hash(data: bytes) -> bytes:
    return digest(b"\0" + data)


def _node_hash(left: bytes, right: bytes) -> bytes:
    return digest(b"\1" + left + right)


def _cover(start: int, end: int) -> list[Position]:
    """The full subtrees that make up a node of the tree, largest first."""
    positions = []
    while start < end:
        level = (end - start).bit_length() - 1
        positions.append((level, start >> level))
        start += 1 << level
    return positions


def _fold(hashes: Sequence[bytes]) -> bytes:
    root = hashes[-1]
    for left in reversed(hashes[:-1]):
        root = _node_hash(left, root)
    return root


class Frontier(Struct, frozen=True):
    """All that appending needs of a tree: one hash for each set bit of its size."""

    size: int = 0
    hashes: tuple[bytes, ...] = ()

    @classmethod
    def load(cls, subtrees: Subtrees, size: int) -> Self:
        return cls(size, tuple(map(subtrees, _cover(0, size))))

    @property
    def root(self) -> bytes:
        return _fold(self.hashes) if self.size else EMPTY_ROOT

    def append(self, data: bytes) -> tuple["Frontier", dict[Position, bytes]]:
        """The tree with one more leaf, and the subtrees that this completes, for storing."""
        return self.append_hash(leaf_hash(data))

    def append_hash(self, node: bytes) -> tuple["Frontier", dict[Position, bytes]]:
        hashes = list(self.hashes)
        level, index = 0, self.size
        completed = {(level, index): node}
        while index & 1:
            level, index, node = level + 1, index >> 1, _node_hash(hashes.pop(), node)
            completed[level, index] = node
        return Frontier(self.size + 1, (*hashes, node)), completed


_Span: TypeAlias = tuple[int, int]


def _siblings(index: int, size: int) -> list[_Span]:
    """Those passed on the way from the root to a leaf, lowest first."""
    start, end = 0, size
    siblings = []
    while end - start > 1:
        middle = start + (1 << ((end - start - 1).bit_length() - 1))
        if index < middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return siblings[::-1]


def subtree_hash(hashes: Sequence[bytes]) -> bytes:
    """The root above the nodes of one level of a full subtree."""
    while len(hashes) > 1:
        hashes = list(map(_node_hash, hashes[::2], hashes[1::2]))
    return hashes[0]


def proof_positions(index: int, size: int) -> list[Position]:
    """What `inclusion_proof` will ask for, so that it can be fetched first."""
    return [position for span in _siblings(index, size) for position in _cover(*span)]


def inclusion_proof(subtrees: Subtrees, index: int, size: int) -> list[bytes]:
    if not 0 <= index < size:
        raise ValueError(f"a tree of {size} leaves has no leaf {index}")
    return [_fold([subtrees(position) for position in _cover(*span)]) for span in _siblings(index, size)]


def _consistency_spans(old: int, size: int) -> list[_Span]:
    if not 0 <= old <= size:
        raise ValueError(f"a tree of {size} leaves never had {old}")
    if old in (0, size):
        return []
    # The path of the old tree's last leaf, from the largest full subtree that ends with it.
    width = old & -old
    above = [(start, end) for start, end in _siblings(old - 1, size) if start >= old or end <= old - width]
    return above if width == old else [(old - width, old), *above]


def consistency_positions(old: int, size: int) -> list[Position]:
    """What `consistency_proof` will ask for."""
    return [position for span in _consistency_spans(old, size) for position in _cover(*span)]


def consistency_proof(subtrees: Subtrees, old: int, size: int) -> list[bytes]:
    """That the tree of `size` leaves begins with that of `old`."""
    return [_fold(list(map(subtrees, _cover(*span)))) for span in _consistency_spans(old, size)]


def is_included(data: bytes, index: int, size: int, root: bytes, proof: Sequence[bytes]) -> bool:
    if not 0 <= index < size:
        return False
    siblings = _siblings(index, size)
    if len(proof) != len(siblings) or any(len(node) != HASH_SIZE for node in proof):
        return False
    node = leaf_hash(data)
    for (start, _), sibling in zip(siblings, proof, strict=True):
        node = _node_hash(node, sibling) if start > index else _node_hash(sibling, node)
    return node == root
