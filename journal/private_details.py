"""The fields of a detail that hold users' data. They are stored in the entry's payload, and go with it.

They follow the payload's JSON as a second JSON value, after a zero byte, which JSON never holds. A `Record`
has them in its detail with the rest, which is also where format 1 stored them.
"""

from typing import Any, TypeAlias

import msgspec

from cellmesh.journal.encoding import SALT_SIZE, Malformed, plain
from cellmesh.journal.records import Kind

Detail: TypeAlias = dict[str, Any] | None

FIELDS = {
    Kind.START: ("label", "correlation"),
    Kind.CHILD: ("label", "correlation"),
    Kind.WAITING: ("agent", "approvers"),
    Kind.MESSAGE: ("id",),
}
SEPARATOR = b"\0"


def public(kind: Kind, detail: Detail) -> Detail:
    """What stands in the entry's body."""
    fields = FIELDS.get(kind, ())
    return detail and ({key: value for key, value in detail.items() if key not in fields} or None)


def suffix(kind: Kind, detail: Detail) -> bytes:
    """What follows the payload. Raises `Malformed`."""
    if not (private := {key: detail[key] for key in FIELDS.get(kind, ()) if detail and key in detail}):
        return b""
    try:
        return SEPARATOR + msgspec.json.encode(plain(private))
    except UnicodeEncodeError:
        raise Malformed("text holds a lone surrogate, which is not Unicode") from None


def split(kind: Kind, detail: Detail, salted: bytes) -> tuple[Detail, bytes]:
    """From a body's detail and its stored payload, the whole detail and the JSON. Raises `Malformed`."""
    if kind not in FIELDS or (end := salted.find(SEPARATOR, SALT_SIZE)) < 0:
        return detail, salted[SALT_SIZE:]
    try:
        private = plain(msgspec.json.decode(salted[end + 1 :], type=dict))
    except (ValueError, RecursionError):
        raise Malformed("what follows its payload is not a map of details") from None
    if not private.keys() <= set(FIELDS[kind]).difference(detail or ()):
        raise Malformed("what follows its payload has a field that does not belong there")
    return {**(detail or {}), **private}, salted[SALT_SIZE:end]
