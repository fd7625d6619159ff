"""The framing that segments and bundles share: counted lists of entries, objects and hashes.

Every item takes at least 32 bytes, so reading needs memory in proportion to the input.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from cellmesh.journal.encoding import HASH_SIZE, SIGNATURE_SIZE, Malformed
from cellmesh.journal.records import Signed
from cellmesh.journal.signatures import MAX_PATH

LENGTH_SIZE = 4

_SIZE_BITS = 24
"""Of the number before a body. Its first byte counts the hashes of the path that follows the signature."""
_REPEATED = 0xFF
"""As that byte: the signature and path are those of the item before, and are left out."""


class FrameWriter:
    def __init__(self, magic: bytes) -> None:
        self.parts = [magic]

    def number(self, value: int) -> None:
        self.parts.append(value.to_bytes(LENGTH_SIZE))

    def sized(self, data: bytes) -> None:
        self.parts += (len(data).to_bytes(LENGTH_SIZE), data)

    def signed(self, items: Collection[Signed], *, compact: bool = False) -> None:
        """`compact` leaves repeated signatures out, which is for data that is not compressed."""
        parts, last = self.parts, None
        parts.append(len(items).to_bytes(LENGTH_SIZE))
        for body, signature in items:
            if compact and signature == last:
                parts += ((_REPEATED << _SIZE_BITS | len(body)).to_bytes(LENGTH_SIZE), body)
            else:
                hashes, last = (len(signature) - SIGNATURE_SIZE) // HASH_SIZE, signature
                parts += ((hashes << _SIZE_BITS | len(body)).to_bytes(LENGTH_SIZE), body, signature)

    def objects(self, objects: Mapping[bytes, bytes]) -> None:
        parts = self.parts
        parts.append(len(objects).to_bytes(LENGTH_SIZE))
        for address, data in sorted(objects.items()):
            parts += (address, len(data).to_bytes(LENGTH_SIZE), data)

    def hashes(self, hashes: Collection[bytes]) -> None:
        self.number(len(hashes))
        self.parts += sorted(hashes)

    def finish(self) -> bytes:
        return b"".join(self.parts)


class FrameReader:
    def __init__(self, data: bytes | memoryview, magic: bytes, most: int | None = None) -> None:
        """`most` limits the items of each list."""
        if not (start := bytes(data[: len(magic)])).startswith(magic):
            name, _, version = magic.strip().decode().rpartition(" ")
            if start.startswith(name.encode() + b" "):
                raise Malformed(
                    f"this {name} is not of format version {version}; a newer cellmesh may read it"
                )
            raise Malformed(f"this is not a {name}")
        self._data, self._most = data, most
        self._at = len(magic)

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise Malformed(f"the data is cut short: {size:,} bytes are expected at byte {start:,}")
        taken = self._data[start : self._at]
        return taken if isinstance(taken, bytes) else bytes(taken)

    def number(self) -> int:
        return int.from_bytes(self._take(LENGTH_SIZE))

    def _each(self) -> Iterator[int]:
        count = self.number()
        if count * HASH_SIZE > len(self._data) - self._at:
            raise Malformed(f"the data is cut short: {count:,} items are expected at byte {self._at:,}")
        if self._most is not None and count > self._most:
            raise Malformed(f"a list of {count:,} items is over the limit of {self._most:,}")
        return iter(range(count))

    def sized(self) -> bytes:
        return self._take(self.number())

    def signed(self, *, compact: bool = False) -> list[Signed]:
        items: list[Signed] = []
        for _ in self._each():
            hashes, size = divmod(self.number(), 1 << _SIZE_BITS)
            if hashes == _REPEATED and compact and items:
                items.append((self._take(size), items[-1][1]))
            elif hashes <= MAX_PATH:
                items.append((self._take(size), self._take(SIGNATURE_SIZE + hashes * HASH_SIZE)))
            else:
                raise Malformed(f"a signature's path of {hashes} hashes is over the limit of {MAX_PATH}")
        return items

    def objects(self) -> dict[bytes, bytes]:
        pairs = [(self._take(HASH_SIZE), self.sized()) for _ in self._each()]
        _check_order([address for address, _ in pairs])
        return dict(pairs)

    def hashes(self) -> list[bytes]:
        hashes = [self._take(HASH_SIZE) for _ in self._each()]
        _check_order(hashes)
        return hashes

    def finish(self) -> None:
        if self._at != len(self._data):
            raise Malformed(f"{len(self._data) - self._at:,} bytes follow the end")


def _check_order(hashes: list[bytes]) -> None:
    if any(earlier >= later for earlier, later in pairwise(hashes)):
        raise Malformed("hashes are repeated or out of order")
