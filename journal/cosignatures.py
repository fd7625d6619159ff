"""Witnesses' keys and cosignatures, as C2SP's signed-note and tlog-cosignature define them."""

import base64
import re
from typing import Self

from msgspec import Struct

from cellmesh.journal.checkpoints import KEY_ID_SIZE, KeyType, key_id, signature_lines
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed
from cellmesh.journal.keys import Label, signed_by

_VERIFIER_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_TIME_SIZE = 8


class WitnessKey(Struct, frozen=True):
    name: str
    public: bytes

    @classmethod
    def from_text(cls, text: str) -> Self:
        """From a verifier key. Raises `Malformed`."""
        if (match := _VERIFIER_KEY.fullmatch(text.removeprefix("\ufeff").strip())) is None:
            raise Malformed("a witness's key is one line of the form NAME+ID+KEY, and of Ed25519")
        name, data = match[1], base64.b64decode(match[3])
        if not any(data[0] == each and key_id(name, each, data[1:]).hex() == match[2] for each in KeyType):
            raise Malformed(f"the key of the witness {name!r} is damaged, or of an unknown type")
        # Some witnesses publish their key with the type of a plain signature.
        return cls(name, data[1:])

    @property
    def id(self) -> bytes:
        return key_id(self.name, KeyType.COSIGNATURE, self.public)

    def find(self, lines: str) -> bytes | None:
        """Its cosignature among the signature lines of a note, unchecked. Raises `Malformed`."""
        own = (data for name, data in signature_lines(lines) if name == self.name and self.made(data))
        return next(own, None)

    def made(self, cosignature: bytes) -> bool:
        """By its key id alone."""
        return cosignature.startswith(self.id)

    def time_of(self, cosignature: bytes, text: str) -> int:
        """In seconds since 1970, when it cosigned this text of a checkpoint. Raises `Malformed`."""
        signed = cosignature[KEY_ID_SIZE:]
        seconds, signature = int.from_bytes(signed[:_TIME_SIZE]), signed[_TIME_SIZE:]
        message = f"time {seconds}\n{text}".encode()
        if len(signature) != SIGNATURE_SIZE or not signed_by(
            self.public, Label.COSIGNATURE, message, signature
        ):
            raise Malformed(f"the checkpoint is not what the witness {self.name} cosigned")
        return seconds
