"""The `ledger:` section of a cell's config."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from cellmesh.executors.effects.config import Section
from cellmesh.journal.attestations import MAX_AUTHORITIES, MAX_WITNESSES
from cellmesh.journal.cosignatures import WitnessKey


def _check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("the address of a witness or timestamp authority must be like https://HOST/PATH")


class Witness(Section, frozen=True, kw_only=True):
    url: str
    """Without `/add-checkpoint`."""
    key: Annotated[str, Meta(max_length=512)]
    """Its verifier key."""

    def __post_init__(self) -> None:
        _check_url(self.url)
        WitnessKey.from_text(self.key)


class LedgerSettings(Section, frozen=True, kw_only=True):
    timestamps: Annotated[tuple[str, ...], Meta(max_length=MAX_AUTHORITIES)] = ()
    """The URLs of RFC 3161 authorities."""
    witnesses: Annotated[tuple[Witness, ...], Meta(max_length=MAX_WITNESSES)] = ()
    attest_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 300
    """How often they are asked while the ledger grows."""

    def __post_init__(self) -> None:
        for url in self.timestamps:
            _check_url(url)

    def __bool__(self) -> bool:
        return bool(self.timestamps or self.witnesses)
