"""The keys of a mesh's clearance levels, and how they reach those who are cleared for them.

Each level has an X25519 key pair, to which data keys are wrapped, and an index key for keyed hashes. The
index key never changes, so it travels wrapped to the level's current key.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, Self, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, PublicKey, SealedBox

from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.keys import KEY_SIZE, Key, Label, Public, for_boxes, signed_by

KEY_ID_SIZE = 8
MAX_KEYS = 2000
"""Current and retired together. They must fit in a certificate's file."""

T = TypeVar("T")


def key_id(public: bytes) -> bytes:
    return digest(public)[:KEY_ID_SIZE]


class Level(Struct, frozen=True):
    public: Public
    index_key: bytes
    """In a sealed box to `public`."""
    made: int

    @property
    def id(self) -> bytes:
        return key_id(self.public)


class Levels(Struct, frozen=True):
    """The keys to encrypt to, lowest level first. The root signs it, and the store holds it."""

    v: Literal[1]
    mesh: str
    series: bytes
    """Random, and the same through all rotations."""
    generation: int
    """Counts the rotations."""
    levels: tuple[Level, ...]

    def is_later_than(self, other: "Levels") -> bool:
        return self.series == other.series and self.generation > other.generation

    def signed(self, root_key: Key) -> bytes:
        body = msgspec.msgpack.encode(self)
        return body + root_key.sign(Label.LEVELS, body)

    @classmethod
    def checked(cls, trust: Trust, signed: bytes) -> Self:
        """Raises `Untrusted` or `Malformed`."""
        body, signature = signed[:-SIGNATURE_SIZE], signed[-SIGNATURE_SIZE:]
        roots = (root.public for root in trust.roots if not trust.is_revoked(root.public))
        if not any(signed_by(root, Label.LEVELS, body, signature) for root in roots):
            raise Untrusted(
                f"the root of mesh {trust.mesh} did not sign the level keys: is root.pub current?"
            )
        found = _decoded(body, cls)
        if found.mesh != trust.mesh or len(found.levels) != len(trust.levels):
            raise Untrusted(f"the level keys are of another mesh, {found.mesh}")
        return found


class LevelKey(Struct, frozen=True):
    rank: int
    """Of its level, from 0."""
    private: Public

    @classmethod
    def generate(cls, rank: int) -> Self:
        return cls(rank, os.urandom(KEY_SIZE))

    @property
    def public(self) -> bytes:
        return bytes(PrivateKey(self.private).public_key)

    @property
    def id(self) -> bytes:
        return key_id(self.public)

    def level(self, index_key: bytes, made: int) -> Level:
        return Level(public := self.public, SealedBox(PublicKey(public)).encrypt(index_key), made)


class Grant(Struct, frozen=True):
    """Private keys of levels. The root's home keeps them all, and enrolment hands on some."""

    levels: bytes
    """`Levels` as the root signed it, for a store that does not have it yet."""
    keys: tuple[LevelKey, ...]
    """With retired ones, and those of `following`."""
    following: bytes = b""
    """The signed `Levels` of a rotation that is under way."""

    @property
    def newest(self) -> bytes:
        return self.following or self.levels

    @classmethod
    def generate(cls, trust: Trust, root_key: Key, now: int = 0) -> Self:
        keys = tuple(map(LevelKey.generate, range(len(trust.levels))))
        levels = Levels(
            1, trust.mesh, os.urandom(16), 0, tuple(key.level(os.urandom(KEY_SIZE), now) for key in keys)
        )
        return cls(levels.signed(root_key), keys)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return _decoded(data, cls)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def up_to(self, rank: int) -> "Grant":
        return replace(self, keys=tuple(key for key in self.keys if key.rank <= rank))

    def rotated(self, trust: Trust, root_key: Key, ranks: Iterable[int], now: int) -> "Grant":
        """With new keys for these levels in `following`."""
        old, private = Levels.checked(trust, self.newest), {key.id: key.private for key in self.keys}
        levels, new = list(old.levels), tuple(map(LevelKey.generate, ranks))
        for key in new:
            level = levels[key.rank]
            levels[key.rank] = key.level(
                SealedBox(PrivateKey(private[level.id])).decrypt(level.index_key), now
            )
        following = replace(old, generation=old.generation + 1, levels=tuple(levels))
        return Grant(self.levels, self.keys + new, following.signed(root_key))

    def signed_anew(self, trust: Trust, root_key: Key) -> "Grant":
        """By a new root. What a revoked one signed is taken too, since only the root's home has this."""
        trust = trust.for_run_sealed_at(-1)
        levels, following = (
            each and Levels.checked(trust, each).signed(root_key) for each in (self.levels, self.following)
        )
        return Grant(levels, self.keys, following)

    def sealed_to(self, public: bytes) -> bytes:
        """For the holder of a certified key."""
        return SealedBox(for_boxes(public)).encrypt(self.encode())

    def handover(self, public: bytes) -> bytes:
        """For the store to carry to the holder of a certified key: each key, in a box to the one before it.

        So it opens only for one who has an earlier key, and a backup of it is void once that is destroyed.
        """
        latest: dict[int, LevelKey] = {}
        boxes = []
        for key in self.keys:
            if earlier := latest.get(key.rank):
                boxes.append((earlier.id, SealedBox(PublicKey(earlier.public)).encrypt(key.private)))
            latest[key.rank] = key
        return SealedBox(for_boxes(public)).encrypt(msgspec.msgpack.encode(boxes))

    @classmethod
    def unsealed(cls, sealed: bytes, key: Key) -> Self:
        try:
            return cls.decode(SealedBox(key.for_boxes()).decrypt(sealed))
        except CryptoError:
            raise Malformed("its level keys are damaged, or were sealed to another key") from None


def keys_of(grants: Iterable[Grant]) -> list[LevelKey]:
    return list(dict.fromkeys(key for grant in grants for key in grant.keys))


def handed_over(handovers: Iterable[bytes], holder: Key, held: Iterable[LevelKey]) -> list[LevelKey]:
    """The successors of the keys that are `held`. Nothing is signed, so what does not open is passed over."""
    boxes = defaultdict(list)
    for handover in handovers:
        with suppress(CryptoError, Malformed):
            opened = SealedBox(holder.for_boxes()).decrypt(handover)
            for id, box in _decoded(opened, list[tuple[bytes, bytes]]):
                boxes[id].append(box)
    known = list(held)
    count, seen = len(known), set(known)
    for earlier in known:
        for box in boxes.pop(earlier.id, ()):
            with suppress(CryptoError):
                key = LevelKey(earlier.rank, SealedBox(PrivateKey(earlier.private)).decrypt(box))
                if len(key.private) == KEY_SIZE and key not in seen:
                    seen.add(key)
                    known.append(key)
    return known[count:]


def _decoded(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except ValueError:
        raise Malformed("the level keys are damaged, or from a newer cellmesh") from None
