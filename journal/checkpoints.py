"""The ledger's signed size and root, as a C2SP checkpoint inside a C2SP signed note."""

import base64
import re

from msgspec import Struct

from cellmesh.journal.certificates import Certificate, Identity, Purpose, Untrusted
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.keys import Label, signed_by

MAX_NOTE_SIZE = 256 * 1024
MAX_SIGNATURES = 100

_ED25519 = b"\1"
_KEY_ID_SIZE = 4
_SIGNATURE_LINE = re.compile(r"— ([^\s+]+) ((?:[A-Za-z0-9+/]{4})+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")
_CHECKPOINT = re.compile(r"([^\n]+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n(?:[^\n]+\n)*")


class Checkpoint(Struct, frozen=True):
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{_base64(self.root)}\n"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _key_id(name: str, public: bytes) -> bytes:
    return digest(name.encode() + b"\n" + _ED25519 + public)[:_KEY_ID_SIZE]


def origin(mesh: str) -> str:
    """The name of a mesh's ledger, and of every key that signs for it."""
    return f"cellmesh/{mesh}"


def note(text: str, name: str, public: bytes, signature: bytes) -> str:
    return f"{text}\n— {name} {_base64(_key_id(name, public) + signature)}\n"


def open_note(signed: str, name: str, public: bytes) -> tuple[str, bytes]:
    """A note's text and this key's signature on it. Raises `Malformed`, or `Untrusted` if it has none."""
    if len(signed) > MAX_NOTE_SIZE:
        raise Malformed(f"the note is over the limit of {MAX_NOTE_SIZE:,} characters")
    text, blank, signatures = signed.rpartition("\n\n")
    lines = signatures.split("\n")
    if not blank or lines.pop() or re.search(r"[\x00-\x09\x0b-\x1f\ud800-\udfff]", signed):
        raise Malformed("this is not a signed note: text, a blank line, then lines of signatures")
    if not 0 < len(lines) <= MAX_SIGNATURES:
        raise Malformed(f"a note has 1 to {MAX_SIGNATURES} signatures, not {len(lines)}")
    text += "\n"
    found = None
    for line in lines:
        match = _SIGNATURE_LINE.fullmatch(line)
        if match is None:
            raise Malformed("a signature line of the note is damaged")
        data = base64.b64decode(match[2])
        if match[1] == name and data.startswith(_key_id(name, public)):
            found = data[_KEY_ID_SIZE:]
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
