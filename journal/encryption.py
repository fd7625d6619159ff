"""Encrypting what users supply or compute, so that only those who are cleared for its level can read it.

Data is encrypted with AES-256-GCM under a data key, which is wrapped to a level in a sealed box. An envelope
carries its wrapped key at its start, so rotating a level's key changes those bytes and no others.
"""

import hashlib
import hmac
import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from nacl.bindings import crypto_box_seal, crypto_box_seal_open, crypto_box_SEALBYTES
from nacl.exceptions import CryptoError

from cellmesh.journal.encoding import HASH_SIZE, Malformed, digest
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.levels import KEY_ID_SIZE, LevelKey, Levels, key_id
from cellmesh.journal.store.contract import StoreError

MAGIC = b"cellmesh envelope 1\n"
NONCE_SIZE = 12
RANK_SIZE = 2
WRAPPED_SIZE = RANK_SIZE + KEY_ID_SIZE + crypto_box_SEALBYTES + KEY_SIZE + HASH_SIZE
"""The level's rank, the id of its key, and a sealed box with the data key and the hash of its owner."""
CLEAR_LENGTH_SIZE = 4
CACHED_KEYS = 16_384


class Locked(StoreError):
    """This process lacks the key of a level. The message names the level and the key."""


class Cipher:
    """A ciphertext is bound to a name, so it cannot be passed off as another."""

    __slots__ = ("_aead", "secret")

    def __init__(self, secret: bytes) -> None:
        self.secret, self._aead = secret, AESGCM(secret)

    def encrypt(self, name: str, data: bytes) -> bytes:
        nonce = os.urandom(NONCE_SIZE)
        return nonce + self._aead.encrypt(nonce, data, name.encode())

    def decrypt(self, name: str, data: bytes) -> bytes:
        """Raises `Malformed`."""
        try:
            return self._aead.decrypt(data[:NONCE_SIZE], memoryview(data)[NONCE_SIZE:], name.encode())
        except (InvalidTag, ValueError):
            raise _changed(name) from None

    def tag(self, data: bytes) -> bytes:
        """A keyed hash."""
        return hmac.digest(hmac.digest(self.secret, b"tag", "sha256"), data, "sha256")


class DataKey(Cipher):
    __slots__ = ("_keyring", "_wrapped", "owner")

    def __init__(self, keyring: "Keyring", secret: bytes, wrapped: bytes, owner: str) -> None:
        super().__init__(secret)
        self._keyring, self._wrapped, self.owner = keyring, wrapped, owner

    @property
    def wrapped(self) -> bytes:
        """To its level's current key, so that nothing new is stored under one that a rotation has retired."""
        if not self._keyring.is_current(self._wrapped):
            self._wrapped = self._keyring.wrap(
                _rank(self._wrapped), self.secret + digest(self.owner.encode())
            )
        return self._wrapped

    def envelope(self, data: bytes, clear: bytes = b"") -> bytes:
        """`clear` can be read without a key, and cannot be changed."""
        return Envelope(self.wrapped, clear, self.encrypt(_bound(self.owner, clear), data)).encode()

    def opened(self, envelope: "Envelope") -> bytes:
        try:
            return self.decrypt(_bound(self.owner, envelope.clear), envelope.ciphertext)
        except Malformed:
            raise _changed(self.owner) from None


class Envelope(NamedTuple):
    wrapped: bytes
    clear: bytes
    ciphertext: bytes

    @classmethod
    def decode(cls, data: bytes, name: str) -> Self:
        """Raises `Malformed`, with this name for the data."""
        start = len(MAGIC) + WRAPPED_SIZE + CLEAR_LENGTH_SIZE
        end = start + int.from_bytes(data[start - CLEAR_LENGTH_SIZE : start])
        if not data.startswith(MAGIC) or len(data) < end:
            raise _changed(name)
        return cls(data[len(MAGIC) : len(MAGIC) + WRAPPED_SIZE], data[start:end], data[end:])

    def encode(self) -> bytes:
        length = len(self.clear).to_bytes(CLEAR_LENGTH_SIZE)
        return b"".join((MAGIC, self.wrapped, length, self.clear, self.ciphertext))

    @property
    def rank(self) -> int:
        """Of its level."""
        return _rank(self.wrapped)


class Keyring:
    """The public keys of all levels, and the private keys that this process holds.

    A level of None is the lowest. Whatever needs a private key raises `Locked` without it.
    """

    def __init__(self, names: tuple[str, ...], levels: Levels, keys: Iterable[LevelKey]) -> None:
        self.names, self.levels = names, levels
        self._keys: dict[bytes, tuple[int, bytes, bytes]] = {}
        """By id: the rank, and the public and the private key."""
        self._given: list[LevelKey] | None = None
        self._index_keys: dict[int, bytes] = {}
        self.unwrap = lru_cache(CACHED_KEYS)(self._unwrap)
        self.look_again: Callable[[], None] = lambda: None
        """Is called before a key is found missing, since a rotation may just have brought it."""
        self.listeners: set[Callable[[], None]] = set()
        """Each is called after a change, also of the mesh's root or its revocations."""
        self.update(levels, keys)

    def update(self, levels: Levels, keys: Iterable[LevelKey]) -> None:
        """It never goes back to an earlier generation, and lets go of no current key."""
        if levels.series != self.levels.series or levels.generation < self.levels.generation:
            levels = self.levels
        if (given := list(keys)) == self._given and levels == self.levels:
            return
        self.levels, self._given, self._ids = levels, given, [level.id for level in levels.levels]
        self._keys = {id: key for id, key in self._keys.items() if id in self._ids}
        self._keys |= {key_id(public := key.public): (key.rank, public, key.private) for key in given}
        self.unwrap.cache_clear()
        self.notify()

    def notify(self) -> None:
        for listener in self.listeners:
            listener()

    def up_to(self, level: str) -> "Keyring":
        """One without the private keys of higher levels, which follows this one through rotations."""
        lower, rank = Keyring(self.names, self.levels, ()), self.rank(level)

        def follow() -> None:
            lower.update(self.levels, [key for key in self._given or () if key.rank <= rank])

        follow()
        self.listeners.add(follow)
        lower.look_again = lambda: self.look_again()
        return lower

    @property
    def key_ids(self) -> frozenset[str]:
        """Of its private keys."""
        return frozenset(id.hex() for id in self._keys)

    @property
    def held(self) -> list[str]:
        """The levels that it can read, lowest first."""
        return [name for name in self.names if self.holds(name)]

    def rank(self, level: str | None) -> int:
        """A level outside the mesh's list counts as the highest."""
        return 0 if level is None else self.names.index(level) if level in self.names else len(self.names) - 1

    def holds(self, level: str | None) -> bool:
        return self._ids[self.rank(level)] in self._keys

    def require(self, level: str | None) -> None:
        self._pair(rank := self.rank(level), self._ids[rank])

    def require_up_to(self, level: str | None) -> None:
        for name in self.names[: self.rank(level) + 1]:
            self.require(name)

    def new_key(self, level: str | None, owner: str) -> DataKey:
        """It can be unwrapped only in the name of this owner."""
        secret = os.urandom(KEY_SIZE)
        return DataKey(self, secret, self.wrap(self.rank(level), secret + digest(owner.encode())), owner)

    def encrypt(self, level: str | None, owner: str, data: bytes, clear: bytes = b"") -> bytes:
        """An envelope with a key of its own."""
        return self.new_key(level, owner).envelope(data, clear)

    def decrypt(self, owner: str, data: bytes) -> bytes:
        """Raises `Malformed` for anything but an envelope that was made for this owner."""
        envelope = Envelope.decode(data, owner)
        return self.unwrap(envelope.wrapped, owner).opened(envelope)

    def tag(self, text: str, level: str | None = None) -> str:
        """A keyed hash, for an index. Under the lowest level every cell can compute it."""
        if (index_key := self._index_keys.get(rank := self.rank(level))) is None:
            pair = self._pair(rank, self._ids[rank])
            index_key = self._index_keys[rank] = crypto_box_seal_open(
                self.levels.levels[rank].index_key, *pair
            )
        return hmac.digest(index_key, text.encode(errors="surrogatepass"), "sha256")[:16].hex()

    def nearest(self, level: str | None) -> str | None:
        """The highest level that it holds, up to this one."""
        return next(filter(self.holds, reversed(self.names[: self.rank(level) + 1])), None)

    def fingerprint(self, text: str, level: str | None) -> str:
        """A keyed hash that only those can check who are cleared as far as its writer, up to this level."""
        level = self.nearest(level)
        return f"{self.rank(level)}:{self.tag(text, level)}"

    def may_match(self, fingerprint: str, text: str) -> bool:
        """Also true for an empty fingerprint, and for one that this process cannot check."""
        rank, _, tag = fingerprint.partition(":")
        level = self.names[int(rank or 0)]
        return not tag or not self.holds(level) or self.tag(text, level) == tag

    def is_current(self, wrapped: bytes) -> bool:
        return (rank := _rank(wrapped)) < len(self._ids) and wrapped.startswith(self._ids[rank], RANK_SIZE)

    def rewrapped(self, name: str, data: bytes) -> bytes | None:
        """An envelope under its level's current key. None if it is that already, or is no envelope."""
        wrapped = data[len(MAGIC) : (end := len(MAGIC) + WRAPPED_SIZE)]
        if not data.startswith(MAGIC) or self.is_current(wrapped):
            return None
        content = self._content(wrapped, name)
        return b"".join((MAGIC, self.wrap(_rank(wrapped), content), memoryview(data)[end:]))

    def wrap(self, rank: int, content: bytes) -> bytes:
        sealed = crypto_box_seal(content, self.levels.levels[rank].public)
        return rank.to_bytes(RANK_SIZE) + self._ids[rank] + sealed

    def _unwrap(self, wrapped: bytes, owner: str) -> DataKey:
        content = self._content(wrapped, owner)
        if content[KEY_SIZE:] != digest(owner.encode()):
            raise _changed(owner)
        return DataKey(self, content[:KEY_SIZE], wrapped, owner)

    def _content(self, wrapped: bytes, name: str) -> bytes:
        if (rank := _rank(wrapped)) >= len(self.names):
            raise _changed(name)
        pair = self._pair(rank, wrapped[RANK_SIZE : RANK_SIZE + KEY_ID_SIZE])
        try:
            return crypto_box_seal_open(wrapped[RANK_SIZE + KEY_ID_SIZE :], *pair)
        except CryptoError:
            raise _changed(name) from None

    def _pair(self, rank: int, id: bytes) -> tuple[bytes, bytes]:
        if id not in self._keys:
            self.look_again()
        if (key := self._keys.get(id)) is None:
            raise Locked(
                f"this needs the key {id.hex()} of the level {self.names[rank]!r}, which is not here: use a "
                "home that is enrolled for that level, with its latest .cert file or levels.key. "
                "`cellmesh doctor` lists a home's keys"
            )
        if key[0] != rank:  # Or a rotation would wrap it to a lower level.
            raise _changed(f"what is wrapped to the key {id.hex()}")
        return key[1:]


def stable_hash(data: bytes) -> bytes:
    """The SHA-256 of stored data, less the wrapped key of an envelope, which a rotation changes."""
    skipped = len(MAGIC) + WRAPPED_SIZE if data.startswith(MAGIC) else 0
    return hashlib.sha256(memoryview(data)[skipped:]).digest()


def _rank(wrapped: bytes) -> int:
    return int.from_bytes(wrapped[:RANK_SIZE])


def _bound(owner: str, clear: bytes) -> str:
    return f"{owner} {clear.hex()}"


def _changed(name: str) -> Malformed:
    return Malformed(f"{name} has been changed or damaged, and does not decrypt: restore it from a backup")
