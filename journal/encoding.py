"""Deterministic CBOR with text keys and no floats or tags: one value, one encoding."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, NoReturn, TypeAlias, TypeVar

import cbor2
import msgspec

HASH_SIZE = 32
SALT_SIZE = 16
SIGNATURE_SIZE = 64
MAX_DEPTH = 16
"""Levels of lists and maps in an entry's detail."""
MAX_INTEGER = 2**63 - 1
MAX_BODY_SIZE = 1024 * 1024

Hash: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=HASH_SIZE, max_length=HASH_SIZE)]
Signature: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=SIGNATURE_SIZE, max_length=SIGNATURE_SIZE)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]

T = TypeVar("T")


class Malformed(ValueError):
    """Bytes that are not in the format, or a value that the format cannot hold."""


class _NoTags(Mapping[int, Any]):
    """Stands before cbor2's own tag decoders, which would compile patterns and parse mail."""

    def __getitem__(self, tag: int) -> NoReturn:
        raise Malformed(f"tag {tag} is not allowed")

    def __iter__(self) -> Iterator[int]:
        return iter(())

    def __len__(self) -> int:
        return 0


_NO_TAGS = _NoTags()


def digest(data: bytes) -> bytes:
    """The address of an object, and the hash of an entry's body."""
    return hashlib.sha256(data).digest()


def _key_order(key: object) -> tuple[int, bytes]:
    if not isinstance(key, str):
        raise Malformed(f"a map key must be text, not {type(key).__name__}")
    encoded = key.encode(errors="surrogatepass")
    return len(encoded), encoded


def plain(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy with every map in deterministic order. Refuses what the format does not allow."""
    if value is None or isinstance(value, (str, bytes)):
        return value
    if isinstance(value, int):
        if not -MAX_INTEGER - 1 <= value <= MAX_INTEGER:
            raise Malformed("an integer does not fit in 64 bits")
        return value
    if depth == 0:
        raise Malformed(f"lists and maps are nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {key: plain(value[key], depth - 1) for key in sorted(value, key=_key_order)}
    if isinstance(value, (list, tuple)):
        return [plain(item, depth - 1) for item in value]
    raise Malformed(f"a value of type {type(value).__name__} is not allowed")


def encode(fields: Mapping[str, Any]) -> bytes:
    """A map without the fields that are None."""
    present = {key: value for key, value in fields.items() if value is not None}
    data = encode_ordered(plain(present, MAX_DEPTH + 1))
    check_size(data, MAX_BODY_SIZE)
    return data


def encode_field(name: str, value: Any) -> bytes:
    """A key and its value. Any map in the value must be in deterministic order."""
    return encode_ordered({name: value})[1:]


def encode_ordered(fields: dict[str, Any]) -> bytes:
    """For a map that is in deterministic order throughout."""
    try:
        return cbor2.dumps(fields)
    except UnicodeEncodeError:
        raise Malformed("text holds a lone surrogate, which is not Unicode") from None


def check_size(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise Malformed(f"a body of {len(data):,} bytes is over the limit of {limit:,}")


@lru_cache(256)
def _in_order(names: tuple[str, ...]) -> bool:
    """Bodies come with the same few sets of fields again and again."""
    return list(names) == sorted(sorted(names), key=len)


def decode(data: bytes, shape: type[T], *, version: int, limit: int = MAX_BODY_SIZE) -> T:
    """Read a map with a version `v`, whose field names are ASCII and which holds no map inside a list."""
    check_size(data, limit)
    try:
        fields = cbor2.loads(
            data, semantic_decoders=_NO_TAGS, max_depth=MAX_DEPTH + 2, strict_hashable_types=True
        )
    except (cbor2.CBORError, Malformed) as error:
        raise Malformed(f"not valid CBOR: {error.__cause__ or error}") from None
    if not isinstance(fields, dict):
        raise Malformed("not a CBOR map")
    found = fields.get("v")
    if type(found) is int and found != version:
        raise Malformed(f"format version {found} is not known; this cellmesh reads version {version}")
    for name, value in fields.items():
        if value is None:
            raise Malformed("a field is null")
        if type(value) is dict:
            fields[name] = plain(value)
    try:
        decoded = msgspec.convert(fields, shape, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        # The message may quote a key from the input.
        raise Malformed(ascii(str(error)[:200])[1:-1]) from None
    # Writing it again shows duplicate keys, trailing bytes and padded lengths, which cbor2 lets pass.
    if not _in_order(tuple(fields)) or cbor2.dumps(fields) != data:
        raise Malformed("not deterministic CBOR (a repeated or misplaced key, padding or trailing bytes)")
    return decoded
