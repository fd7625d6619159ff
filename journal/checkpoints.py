"""The ledger's signed size and root, as a C2SP checkpoint inside a C2SP signed note."""

import base64
import re
from enum import IntEnum

from msgspec import Struct

from cellmesh.journal.certificates import Certificate, Identity, Purpose, Untrusted
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.keys import Label, signed_by

MAX_NOTE_SIZE = 256 * 1024
MAX_SIGNATURES = 100
KEY_ID_SIZE = 4

_SIGNATURE_LINE = re.compile(r"— ([^\s+]+) ((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")
_CHECKPOINT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")


class KeyType(IntEnum):
    ED25519 = 1
    COSIGNATURE = 4


class Checkpoint(Struct, frozen=True):
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{_base64(self.root)}\n"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def key_id(name: str, kind: KeyType, public: bytes) -> bytes:
    return digest(name.encode() + b"\n" + bytes([kind]) + public)[:KEY_ID_SIZE]


def verifier_key(name: str, public: bytes) -> str:
    """The form in which witnesses, and other readers of signed notes, take a key."""
    kind = KeyType.ED25519
    return f"{name}+{key_id(name, kind, public).hex()}+{_base64(bytes([kind]) + public)}"


def origin(mesh: str) -> str:
    """The name of a mesh's ledger, and of every key that signs for it."""
    return f"cellmesh/{mesh}"


def note(text: str, name: str, public: bytes, signature: bytes) -> str:
    return f"{text}\n{signature_line(name, key_id(name, KeyType.ED25519, public) + signature)}"


def signature_line(name: str, data: bytes) -> str:
    return f"— {name} {_base64(data)}\n"


def signature_lines(lines: str) -> list[tuple[str, bytes]]:
    """The name in each, with its key id and signature. Raises `Malformed`."""
    matches = [_SIGNATURE_LINE.fullmatch(line) for line in lines.removesuffix("\n").split("\n")]
    if not 0 < (count := lines.count("\n")) <= MAX_SIGNATURES:
        raise Malformed(f"a note has 1 to {MAX_SIGNATURES} signatures, not {count}")
    if not all(matches):
        raise Malformed("a signature line of the note is damaged")
    return [(match[1], base64.b64decode(match[2])) for match in matches if match]


def split_note(signed: str) -> tuple[str, str]:
    """Its text, and its lines of signatures. Raises `Malformed`."""
    if len(signed) > MAX_NOTE_SIZE:
        raise Malformed(f"the note is over the limit of {MAX_NOTE_SIZE:,} characters")
    text, blank, signatures = signed.rpartition("\n\n")
    if not blank or not signed.endswith("\n") or re.search(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]", signed):
        raise Malformed("this is not a signed note: text, a blank line, then lines of signatures")
    return text + "\n", signatures


def open_note(signed: str, name: str, public: bytes) -> tuple[str, bytes]:
    """A note's text and this key's signature on it. Raises `Malformed`, or `Untrusted` if it has none."""
    text, lines = split_note(signed)
    found = None
    for signer, data in signature_lines(lines):
        if signer == name and data.startswith(key_id(name, KeyType.ED25519, public)):
            found = data[KEY_ID_SIZE:]
            if not signed_by(public, Label.CHECKPOINT, text.encode(), found):
                raise Malformed(f"the note is not what {name} signed")
    if found is None:
        raise Untrusted(f"the note has no signature by this key of {name}")
    return text, found


def sign_checkpoint(identity: Identity, size: int, root: bytes) -> str:
    if identity.certificate.purpose is not Purpose.LEDGER:
        raise Malformed(f"{identity.name!r} is not certified for the ledger")
    name = origin(identity.mesh)
    text = Checkpoint(name, size, root).text
    return note(text, name, identity.key.public, identity.key.sign(Label.CHECKPOINT, text.encode()))


def _as_signed(kept: str) -> str:
    """An auditor keeps this text for years, in whatever an editor or a mail program makes of it."""
    return kept.removeprefix("\ufeff").replace("\r\n", "\n").rstrip() + "\n"


def is_checkpoint(kept: str) -> bool:
    """By its form alone, whoever signed it."""
    return _CHECKPOINT.match(_as_signed(kept)) is not None


def open_checkpoint(signed: str, certificate: Certificate) -> tuple[Checkpoint, bytes]:
    """A checkpoint and its signature, given a certificate from `Trust.check`. Cosignatures are ignored."""
    if certificate.purpose is not Purpose.LEDGER:
        raise Malformed(f"{certificate.name!r} is not certified for the ledger")
    name = origin(certificate.mesh)
    text, signature = open_note(_as_signed(signed), name, certificate.public)
    match = _CHECKPOINT.fullmatch(text)
    if match is None or match[1] != name:
        raise Malformed(f"the note is not a checkpoint of {name}")
    return Checkpoint(name, int(match[2]), base64.b64decode(match[3])), signature
