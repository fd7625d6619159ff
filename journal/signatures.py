"""One signature for the commits that a cell has ready at once, each of which can be checked alone.

The last entry of a commit covers the others through their hashes. A lone commit has that entry signed. In a
group those entries are the leaves of a Merkle tree, whose root is signed, and each commit's signature is
followed by the path from its leaf.
"""

from collections.abc import Sequence
from hashlib import sha256
from itertools import repeat

from cellmesh.journal.encoding import HASH_SIZE, SIGNATURE_SIZE
from cellmesh.journal.keys import Key, Label, signed_by
from cellmesh.journal.records import Signed

MAX_PATH = 5
MAX_GROUP = 2**MAX_PATH

_NODE = b"\1"
"""No entry begins with this, so an inner node cannot pass for one."""


def sign(key: Key, commits: Sequence[Sequence[bytes]]) -> list[list[Signed]]:
    """From the bodies of 1 to `MAX_GROUP` commits, of different runs, the entries of each."""
    if len(commits) == 1:
        return [list(zip(commits[0], repeat(key.sign(Label.ENTRY, commits[0][-1]))))]
    root, paths = _tree([sha256(bodies[-1]).digest() for bodies in commits])
    signature = key.sign(Label.GROUP, root)
    return [list(zip(bodies, repeat(signature + path))) for bodies, path in zip(commits, paths, strict=True)]


def covers(public: bytes, last: bytes, signature: bytes) -> bool:
    """Whether the key signed the commit that ends with this body."""
    if len(signature) <= SIGNATURE_SIZE:
        return signed_by(public, Label.ENTRY, last, signature)
    node = sha256(last).digest()
    for at in range(SIGNATURE_SIZE, len(signature), HASH_SIZE):
        node = _parent(node, signature[at : at + HASH_SIZE])
    return signed_by(public, Label.GROUP, node, signature[:SIGNATURE_SIZE])


def _parent(one: bytes, other: bytes) -> bytes:
    """The lower hash comes first, so a path need not say on which side each of its hashes is."""
    return sha256(_NODE + one + other if one < other else _NODE + other + one).digest()


def _tree(nodes: list[bytes]) -> tuple[bytes, list[bytes]]:
    """The root above the nodes, and the path of each. An odd one out moves up as it is."""
    if len(nodes) == 1:
        return nodes[0], [b""]
    left, right = nodes[::2], nodes[1::2]
    root, above = _tree([*map(_parent, left, right), *left[len(right) :]])
    paths = [above[-1]] * len(nodes)
    paths[: 2 * len(right) : 2] = map(bytes.__add__, right, above)
    paths[1::2] = map(bytes.__add__, left[: len(right)], above)
    return root, paths
