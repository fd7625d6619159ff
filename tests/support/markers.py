"""Looking for a marker in whatever a mesh has written, with or without the keys of some levels."""

import base64
import re
import zlib
from contextlib import suppress

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, SealedBox

from cellmesh.journal.compression import zstd
from cellmesh.journal.encryption import MAGIC, NONCE_SIZE, RANK_SIZE, Envelope
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.levels import KEY_ID_SIZE

MARKER = "zq7marker4xj"
_PLAIN = MARKER.encode()
_SPELLINGS = (
    _PLAIN,
    _PLAIN.upper(),
    _PLAIN.hex().encode(),
    _PLAIN.hex().upper().encode(),
    MARKER.encode("utf-16-le")[:-1],
    *(base64.b64encode(bytes(shift) + _PLAIN)[4:-4] for shift in range(3)),
)
_COMPRESSED = re.compile(rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b\x08|(\x28\xb5\x2f\xfd)")


def marked(place):
    return f"{MARKER}-{place}"


def places_in(data):
    """Those whose markers it holds in plain text, in another plain encoding ("?"), or compressed."""
    found = set()
    for form in (data, *_inflated(data)):
        if any(spelling in form for spelling in _SPELLINGS):
            found |= {each.decode() for each in re.findall(_PLAIN + rb"-([a-z]+)", form)} or {"?"}
    return found


def _inflated(data):
    for start in _COMPRESSED.finditer(data):
        reader = zstd.ZstdDecompressor() if start[1] else zlib.decompressobj(zlib.MAX_WBITS | 32)
        with suppress(zlib.error, zstd.ZstdError):
            yield reader.decompress(memoryview(data)[start.start() :])


def places_for(level_keys, values):
    """What these keys give away to a reader who ignores every level, name and authentication tag.

    Each key is tried on each envelope, and each data key that comes of it on every value.
    """
    starts = (rest for value in values for rest in value.split(MAGIC)[1:])  # A volume holds many.
    envelopes = [Envelope.decode(MAGIC + rest, "a value") for rest in starts]
    secrets = set()
    for box in (SealedBox(PrivateKey(key.private)) for key in level_keys):
        for wrapped in {each.wrapped for each in envelopes}:
            with suppress(CryptoError):
                secrets.add(box.decrypt(wrapped[RANK_SIZE + KEY_ID_SIZE :])[:KEY_SIZE])
    ciphertexts = [*(each.ciphertext for each in envelopes), *values]
    found = set()
    for data in (each for each in ciphertexts if len(each) > NONCE_SIZE):
        counter = modes.CTR(data[:NONCE_SIZE] + (2).to_bytes(4))  # Where GCM's key stream begins.
        for secret in secrets:
            found |= places_in(Cipher(algorithms.AES(secret), counter).decryptor().update(data[NONCE_SIZE:]))
    return found
