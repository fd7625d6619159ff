"""The code of skills, timestamps and witnesses."""

import pytest

from cellmesh.cell.config import ConfigError, configure
from cellmesh.dsl import code
from cellmesh.journal import attestations, timestamps
from cellmesh.journal.checkpoints import verifier_key
from cellmesh.journal.encoding import Malformed
from tests.limits.stated import edge, elsewhere, stated

elsewhere(
    "A timestamp",
    timestamps.MAX_TIMESTAMP_SIZE,
    "coordinator/ledger/test_attesting.py::a_party_that_fails_is_named_and_holds_nothing_up",
)


@stated("An attestation", attestations.MAX_ATTESTATION_SIZE)
def test_attestation(most):
    stamp = attestations.Statement(
        "timestamp", "x" * 32, 2**62, bytes(32), bytes(timestamps.MAX_TIMESTAMP_SIZE)
    )
    cosignature = stamp._replace(kind="cosignature", source="x" * 512, data=bytes(76))
    fullest = (stamp,) * attestations.MAX_AUTHORITIES + (cosignature,) * attestations.MAX_WITNESSES
    assert attestations.statements_of(attestations.attestation(fullest)) == fullest
    with pytest.raises(Malformed, match="over the limit"):
        attestations.statements_of(bytes(most + 1))


@stated("Timestamp authorities", attestations.MAX_AUTHORITIES)
def test_authorities(most):
    edge(lambda n: configure(ledger={"timestamps": ["https://a.example"] * n}), most, ConfigError, "length")


@stated("Witnesses", attestations.MAX_WITNESSES)
def test_witnesses(most):
    witness = {"url": "https://a.example", "key": verifier_key("a", bytes(32))}
    edge(lambda n: configure(ledger={"witnesses": [witness] * n}), most, ConfigError, "length")


@stated("A release, version or entry of `code`", code.MAX_NAME)
def test_release(most):
    edge(lambda n: configure(release="r" * n), most, ConfigError, "length")
