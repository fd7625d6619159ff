from contextlib import suppress

import pytest
from msgspec.structs import replace

from cellmesh.journal.certificates import Purpose, Untrusted
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.proofs import (
    BadProof,
    check_proof,
    decode_record,
    encode_record,
    sign_receipt,
    sign_vote,
)
from cellmesh.journal.reader import Invalid, Rule
from cellmesh.journal.records import Kind
from tests.support.journals import NOW, STEP, WAIT, Keys, Writer, result, vote

KEYS = Keys()
WEST = KEYS.identity("west")
APPROVER = KEYS.identity("approver", Purpose.PERSON, roles=["finance"])


@pytest.fixture
def writer():
    return Writer(KEYS.identity("east")).add(Kind.START).add(Kind.INTENT, STEP, 1).add(Kind.INTENT, WAIT, 1)


def receipt(writer, identity=WEST):
    return sign_receipt(identity, writer.run, writer.chain.intent(STEP), result())


def refused(writer, record):
    with pytest.raises(Invalid) as caught:
        writer.append(record).read(KEYS.trust)
    return (caught.value.seq, caught.value.rule) == (len(writer.links) - 1, Rule.PROOF)


def test_a_receipt_travels_to_the_coordinator_and_into_the_journal(writer):
    record = decode_record(encode_record(receipt(writer)))
    assert check_proof(KEYS.trust, writer.run, writer.chain.intent(STEP), record).name == "west"
    entry = writer.append(record).read(KEYS.trust)[-1]
    assert (entry.record, entry.prover.name) == (record, "west")


@pytest.mark.parametrize(
    "change",
    [
        {"proof": None},
        {"payload": b"0"},
        {"payload": None},
        {"outcome": "refused"},
        {"kind": Kind.FAILED},
        {"kind": Kind.TIMER},
        {"detail": {}},
        {"cell": "north"},
        {"cell": None},
        {"path": WAIT},
        {"attempt": 2},
        {"objects": ()},
    ],
)
def test_a_changed_receipt_is_refused(writer, change):
    assert refused(writer, replace(receipt(writer), **change))


def test_payload_bytes_cannot_be_hidden_in_the_salt(writer):
    record = receipt(writer)
    shifted = replace(record, salt=record.salt + record.payload[:1], payload=record.payload[1:])
    with pytest.raises(BadProof):
        check_proof(KEYS.trust, writer.run, writer.chain.intent(STEP), shifted)


def test_an_older_attempts_receipt_does_not_complete_a_newer_one(writer):
    old = receipt(writer)
    writer.add(Kind.FAILED, STEP, 1, cell="west", detail={"unreported": True}).add(Kind.INTENT, STEP, 2)
    assert refused(writer, replace(old, attempt=2))


def test_a_receipt_counts_once(writer):
    record = receipt(writer)
    assert refused(writer.append(record), record)


def test_a_receipt_for_another_run_is_refused(writer):
    assert refused(writer, sign_receipt(WEST, "run-2", writer.chain.intent(STEP), result()))


def test_only_a_failure_can_rest_on_the_coordinators_word(writer):
    assert refused(writer, replace(result(), cell="west", detail={"unreported": True}))


def test_the_coordinators_own_step_needs_no_receipt_until_it_hands_over(writer):
    writer.append(replace(result(), cell="east")).hand_to(WEST, 2).add(Kind.TAKEOVER)
    assert refused(writer, replace(result(path=WAIT), cell="east"))


@pytest.mark.parametrize("signer", [APPROVER, KEYS.identity("west", not_after=NOW - 1)])
def test_a_receipt_needs_a_valid_cell_certificate(writer, signer):
    assert refused(writer, receipt(writer, signer))


def test_a_strangers_receipt_is_untrusted(writer):
    with pytest.raises(Untrusted):
        writer.append(receipt(writer, Keys("other").identity("west"))).read(KEYS.trust)


def test_a_vote_needs_a_proof_only_under_the_signature_scheme(writer):
    assert refused(writer.append(vote(scheme="session")), vote())


@pytest.mark.parametrize(
    "change", [{"path": STEP}, {"outcome": "rejected"}, {"detail": vote(shown=b"x").detail}]
)
def test_a_vote_cannot_be_moved_or_changed(writer, change):
    signed = sign_vote(APPROVER, writer.run, writer.chain.intent(WAIT), vote())
    assert refused(writer.append(signed), replace(signed, **change))


@pytest.mark.parametrize("claim", [{"voter": "director"}, {"roles": ["finance", "legal"]}])
def test_a_voter_cannot_claim_more_than_the_certificate(writer, claim):
    intent = writer.chain.intent(WAIT)
    with pytest.raises(BadProof):
        sign_vote(APPROVER, writer.run, intent, vote(**claim))
    boast = replace(APPROVER.certificate, name=claim.get("voter", "approver"), roles=("finance", "legal"))
    assert refused(writer, sign_vote(replace(APPROVER, certificate=boast), writer.run, intent, vote(**claim)))


def test_a_damaged_record_never_passes_as_another_result(writer):
    record = receipt(writer)
    data = encode_record(record)
    for at in range(len(data)):
        with suppress(Malformed, BadProof):
            changed = decode_record(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
            check_proof(KEYS.trust, writer.run, writer.chain.intent(STEP), changed)
            # The coordinator sets the time, and knows the path and attempt from the intent.
            assert replace(changed, time=NOW, path=STEP, attempt=1) == record
