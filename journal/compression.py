"""Zstandard with a long window, so that a value which comes again costs a few bytes."""

import hashlib
import sys
from collections.abc import Iterator, Sequence

from cellmesh.journal.encoding import HASH_SIZE, Malformed
from cellmesh.journal.frames import LENGTH_SIZE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

WINDOW_LOG = 25
"""A stream finds what it had in its last 32 MiB, and its reader keeps that much in memory."""
VALUE_WINDOW_LOG = 27
MAX_PART_SIZE = 320 * 1024 * 1024
STEP_BYTES = 1024 * 1024
"""Decompressed at a time, so that a part is refused by its header and not after it has been expanded."""
_HEADER_SIZE = 1 + LENGTH_SIZE


def compress(data: bytes, base: bytes = b"") -> bytes:
    """With a `base`, little more than what differs from it."""
    return zstd.compress(data, options=_options(VALUE_WINDOW_LOG), zstd_dict=_prefix(base))


def decompress(data: bytes, base: bytes = b"") -> bytes:
    """Only for what the mesh wrote and has authenticated, since it sets no limit. Raises `Malformed`."""
    try:
        return zstd.decompress(data, zstd_dict=_prefix(base))
    except zstd.ZstdError as error:
        raise _damaged(error) from None


class PartWriter:
    """One Zstandard frame that holds parts, each a byte for its type, its size and its content.

    The frame's hash follows it, since some of its bits can change with no change to what it holds.
    A short stream is compressed in one call, which spares it the tables of a long window.
    """

    def __init__(self) -> None:
        self._zstd = zstd.ZstdCompressor(options=_options(WINDOW_LOG))
        self._held, self._hash = bytearray(), hashlib.sha256()

    def add(self, type: int, content: Sequence[bytes]) -> Iterator[bytes]:
        """The next bytes of the stream, in steps. The content comes in fragments. Raises `Malformed`."""
        _check_size(size := sum(map(len, content)))
        self._held += bytes([type]) + size.to_bytes(LENGTH_SIZE)
        for fragment in content:
            for start in range(0, len(fragment), STEP_BYTES):
                self._held += fragment[start : start + STEP_BYTES]
                if len(self._held) >= STEP_BYTES:
                    self._hash.update(data := self._zstd.compress(self._held))
                    self._held.clear()
                    if data:
                        yield data

    def finish(self) -> bytes:
        self._hash.update(data := self._zstd.compress(self._held, zstd.ZstdCompressor.FLUSH_FRAME))
        return data + self._hash.digest()


class PartReader:
    """It holds one part and the window, whatever it is fed. Both methods raise `Malformed`."""

    def __init__(self) -> None:
        self._zstd = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: WINDOW_LOG})
        self._held, self._hash = bytearray(), hashlib.sha256()
        self._tail = b""
        """The last bytes so far, which may be the hash, and so are not part of it."""
        self._beyond = 0

    def feed(self, data: bytes) -> Iterator[tuple[int, memoryview]]:
        """The parts that these next bytes complete."""
        hashed, self._tail = (both := self._tail + data)[:-HASH_SIZE], both[-HASH_SIZE:]
        self._hash.update(hashed)
        while not self._zstd.eof and (data or not self._zstd.needs_input):
            try:
                self._held += self._zstd.decompress(data, STEP_BYTES)
            except zstd.ZstdError as error:
                raise _damaged(error) from None
            data = b""
            while (end := self._end()) <= len(self._held):
                yield self._take(end)
        self._beyond += len(data)
        if self._beyond + len(self._zstd.unused_data) > HASH_SIZE:
            raise Malformed("bytes follow the end")

    def finish(self) -> None:
        if self._held or self._beyond + len(self._zstd.unused_data) < HASH_SIZE:
            raise Malformed("the data is cut short")
        if self._tail != self._hash.digest():
            raise Malformed("the compressed data does not match its hash")

    def _end(self) -> int:
        _check_size(size := int.from_bytes(self._held[1:_HEADER_SIZE]))
        return _HEADER_SIZE + size

    def _take(self, end: int) -> tuple[int, memoryview]:
        if end < STEP_BYTES:
            part = memoryview(self._held[:end])
            del self._held[:end]
        else:  # Copy what follows it instead.
            part, self._held = memoryview(self._held)[:end], self._held[end:]
        return part[0], part[_HEADER_SIZE:]


def _options(window_log: int) -> dict[int, int]:
    parameter = zstd.CompressionParameter
    return {
        parameter.window_log: window_log,
        parameter.enable_long_distance_matching: True,
    }


def _prefix(base: bytes) -> "tuple[zstd.ZstdDict, int] | None":
    return zstd.ZstdDict(base, is_raw=True).as_prefix if base else None


def _check_size(size: int) -> None:
    if size > MAX_PART_SIZE:
        raise Malformed(f"a part of {size:,} bytes is over the limit of {MAX_PART_SIZE:,}")


def _damaged(error: Exception) -> Malformed:
    return Malformed(f"the compressed data is damaged, or needs too large a window: {error}")
