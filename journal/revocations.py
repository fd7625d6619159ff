"""A root's statement that it has withdrawn a key."""

from msgspec import Struct, structs

from cellmesh.journal.encoding import Count, decode, encode
from cellmesh.journal.keys import Key, Label, Public
from cellmesh.journal.records import Signed

VERSION = 1
MAX_REVOCATION_SIZE = 4096
MAX_REVOCATIONS = 10_000


class Revocation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """It names the key and not a certificate, since a key may have been certified many times."""

    v: int
    mesh: str
    public: Public
    name: str
    """Whose key it was, for people."""
    place: Count
    """The size of the ledger. The key still counts in runs whose seals are leaves below that."""
    time: Count

    def signed(self, root_key: Key) -> Signed:
        body = encode(structs.asdict(self))
        return body, root_key.sign(Label.REVOCATION, body)


def parse(body: bytes) -> Revocation:
    """Read a revocation without asking who signed it."""
    return decode(body, Revocation, version=VERSION, limit=MAX_REVOCATION_SIZE)
