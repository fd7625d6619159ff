"""Ed25519 keys, the labels they sign under, and the text of key files."""

import base64
import os
from enum import Enum
from typing import Annotated, Self, TypeAlias

from msgspec import Meta
from nacl.bindings import (
    crypto_sign_ed25519_pk_to_curve25519,
    crypto_sign_ed25519_sk_to_curve25519,
    crypto_sign_open,
    crypto_sign_seed_keypair,
)
from nacl.exceptions import BadSignatureError, CryptoError
from nacl.public import PrivateKey, PublicKey

from cellmesh.journal import sodium
from cellmesh.journal.encoding import SIGNATURE_SIZE, Malformed

KEY_SIZE = 32

Public: TypeAlias = Annotated[bytes, Meta(min_length=KEY_SIZE, max_length=KEY_SIZE)]


class Label(bytes, Enum):
    """Signed before the body, so that a signature on one kind of object is worthless on another."""

    CERTIFICATE = b"cellmesh certificate 1\0"
    ENTRY = b"cellmesh entry 1\0"
    GROUP = b"cellmesh group 1\0"
    RECEIPT = b"cellmesh receipt 1\0"
    VOTE = b"cellmesh vote 1\0"
    REVOCATION = b"cellmesh revocation 1\0"
    REQUEST = b"cellmesh request 1\0"
    RETENTION = b"cellmesh retention 1\0"
    LEVELS = b"cellmesh levels 1\0"
    SNAPSHOT = b"cellmesh snapshot 1\0"
    ADMIN = b"cellmesh admin 1\0"
    GRANT = b"cellmesh grant 1\0"
    SEALS = b"cellmesh seals 1\0"
    DATA = b"cellmesh data 1\0"
    """What a workflow has the `security` service sign."""
    COSIGNATURE = b"cosignature/v1\n"
    """A witness's, on a checkpoint."""
    CHECKPOINT = b""
    """The signed-note format allows no prefix. Only a ledger key signs these, and it signs nothing else."""


class Form(Enum):
    """The first word of a key or certificate file."""

    PRIVATE_KEY = "cellmesh-private-key-1"
    PUBLIC_KEY = "cellmesh-public-key-1"
    CERTIFICATE = "cellmesh-certificate-1"
    ROOT = "cellmesh-root-1"
    REVOCATION = "cellmesh-revocation-1"
    ADMIN_RECORD = "cellmesh-admin-record-1"
    LEVEL_KEYS = "cellmesh-level-keys-1"
    SEALED_LEVEL_KEYS = "cellmesh-sealed-level-keys-1"


def to_text(form: Form, data: bytes) -> str:
    return f"{form.value} {base64.b64encode(data).decode()}\n"


def from_text(form: Form, text: str | bytes) -> bytes:
    """Errors never quote the text, which may be a private key."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    first, *rest = text.removeprefix("\ufeff").split() or [""]
    if first != form.value:
        found = next((f", but with {other.value}" for other in Form if other.value == first), "")
        raise Malformed(f"it does not start with {form.value}{found}")
    try:
        return base64.b64decode("".join(rest), validate=True)
    except ValueError:
        raise Malformed(f"the text after {form.value} is damaged or cut short") from None


def all_from_text(form: Form, text: str | bytes) -> list[bytes]:
    """From a file that holds one or more of a form, one after another."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    before, *items = text.removeprefix("\ufeff").split(form.value)
    if before.strip() or not items:
        return [from_text(form, text)]
    return [from_text(form, form.value + item) for item in items]


def split_text(form: Form, text: bytes) -> tuple[bytes, bytes | None]:
    """From a file that may end with an item of this form: the text before the item, and its content."""
    before, word, rest = text.partition(form.value.encode())
    return before, from_text(form, word + rest) if word else None


def _sized(key: bytes) -> bytes:
    if len(key) != KEY_SIZE:
        raise Malformed(f"a key has {KEY_SIZE} bytes, not {len(key)}")
    return key


def public_to_text(public: bytes) -> str:
    return to_text(Form.PUBLIC_KEY, public)


def public_from_text(text: str | bytes) -> bytes:
    return _sized(from_text(Form.PUBLIC_KEY, text))


class Key:
    """A private key."""

    __slots__ = ("_secret", "public")

    def __init__(self, seed: bytes) -> None:
        self.public, self._secret = crypto_sign_seed_keypair(_sized(seed))

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(KEY_SIZE))

    @classmethod
    def from_text(cls, text: str | bytes) -> Self:
        return cls(from_text(Form.PRIVATE_KEY, text))

    @classmethod
    def all_from_text(cls, text: str | bytes) -> list[Self]:
        return list(map(cls, all_from_text(Form.PRIVATE_KEY, text)))

    def to_text(self) -> str:
        return to_text(Form.PRIVATE_KEY, self._secret[:KEY_SIZE])

    def sign(self, label: Label, body: bytes) -> bytes:
        return sodium.sign(label + body, self._secret)

    def for_boxes(self) -> PrivateKey:
        """Its X25519 form, which opens what was encrypted to `for_boxes(self.public)`."""
        return PrivateKey(crypto_sign_ed25519_sk_to_curve25519(self._secret))


def for_boxes(public: bytes) -> PublicKey:
    """The X25519 form of a public key."""
    try:
        return PublicKey(crypto_sign_ed25519_pk_to_curve25519(public))
    except CryptoError:
        raise Malformed("it is not an Ed25519 public key") from None


def signed_by(public: bytes, label: Label, body: bytes, signature: bytes) -> bool:
    # libsodium takes signature and message as one string, so a wrong length would move the boundary.
    if len(signature) != SIGNATURE_SIZE or len(public) != KEY_SIZE:
        return False
    try:
        crypto_sign_open(signature + label + body, public)
    except BadSignatureError:
        return False
    return True
