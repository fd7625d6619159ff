"""Which keys a root's public file and its revocations let a reader believe."""

import pytest
from msgspec.structs import replace

from cellmesh.journal.certificates import Identity, Purpose, Trust, Untrusted, certify, root_text
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.keys import Key
from cellmesh.journal.records import Kind
from cellmesh.journal.revocations import Revocation
from cellmesh.journal.verify import Verdict, verify
from tests.support.journals import NOW, Keys, Writer, anchor, whole_run, write_bundle

KEYS = Keys()
RUN = whole_run(KEYS)
ANCHORED = replace(RUN.journal, anchor=anchor(KEYS, RUN))
"""Its seal is leaf 1."""
NEW_ROOT = Key(bytes(32))
ROTATED = Trust(root_text(NEW_ROOT, mesh=KEYS.trust.mesh) + KEYS.public_file)


def revoking(public, place, root=KEYS.root):
    return Revocation(v=1, mesh=KEYS.trust.mesh, public=public, name="x", place=place, time=NOW).signed(root)


def key_of(name):
    return KEYS.identity(name).key.public


def verdict(journal, *revocations, trust=KEYS.trust):
    return verify(write_bundle([journal], revocations), trust).verdict


@pytest.mark.parametrize("name", ["east", "west", "pool", "approver"])
def test_a_revoked_key_counts_only_in_runs_sealed_before_its_place(name):
    assert verdict(ANCHORED, revoking(key_of(name), 2)) is Verdict.COMPLETE
    assert verdict(ANCHORED, revoking(key_of(name), 1)) is Verdict.UNTRUSTED_KEY
    assert verdict(RUN.journal, revoking(key_of(name), 2)) is Verdict.UNTRUSTED_KEY


def test_an_early_start_does_not_save_a_run_that_is_not_sealed():
    writer = Writer(KEYS.identity("east")).add(Kind.START)
    journal = replace(writer.journal, anchor=anchor(KEYS, writer, Kind.START))
    assert verdict(journal, revoking(key_of("east"), 2)) is Verdict.UNTRUSTED_KEY


def test_a_revoked_ledger_key_cannot_backdate_a_run():
    ledger = revoking(key_of("ledger"), 2)
    assert verify(write_bundle([ANCHORED], [ledger]), KEYS.trust).runs[0].checkpoint is None
    assert verdict(ANCHORED, ledger, revoking(key_of("east"), 2)) is Verdict.UNTRUSTED_KEY


def test_the_auditors_own_revocation_counts_where_the_bundle_leaves_it_out_or_has_a_later_one():
    trust = KEYS.trust.knowing([revoking(key_of("east"), 1)])
    assert verdict(ANCHORED, trust=trust) is Verdict.UNTRUSTED_KEY
    assert verdict(ANCHORED, revoking(key_of("east"), 9), trust=trust) is Verdict.UNTRUSTED_KEY


def test_a_bundles_revocations_do_not_outlast_its_check():
    assert verdict(ANCHORED, revoking(key_of("east"), 0)) is Verdict.UNTRUSTED_KEY
    assert verdict(ANCHORED) is Verdict.COMPLETE


def test_a_flipped_bit_in_a_revocation_never_gives_complete():
    signed = revoking(key_of("nobody"), 2)
    data = b"".join(signed)
    for place in range(len(data)):
        changed = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        flipped = write_bundle([ANCHORED], [(changed[:-64], changed[-64:])])
        assert verify(flipped, KEYS.trust).verdict in (Verdict.INVALID, Verdict.UNTRUSTED_KEY)


def test_old_runs_verify_after_the_root_is_rotated_and_new_keys_need_the_new_file():
    key = Key.generate()
    issued = certify(NEW_ROOT, purpose=Purpose.CELL, name="new", public=key.public, mesh=ROTATED.mesh)
    newer = Writer(Identity.of(key, issued)).add(Kind.START).add(Kind.SEAL).journal
    assert verdict(RUN.journal, trust=ROTATED) is verdict(newer, trust=ROTATED) is Verdict.COMPLETE
    assert verdict(newer) is Verdict.UNTRUSTED_KEY


def test_revoking_a_root_withdraws_what_it_certified_and_only_a_later_root_may():
    assert (
        verdict(RUN.journal, revoking(KEYS.root.public, 0, NEW_ROOT), trust=ROTATED) is Verdict.UNTRUSTED_KEY
    )
    for signed in (revoking(NEW_ROOT.public, 0), revoking(key_of("east"), 0, Key.generate())):
        with pytest.raises(Untrusted):
            ROTATED.knowing([signed])


def test_one_file_cannot_hold_the_roots_of_two_meshes():
    with pytest.raises(Malformed, match="different meshes"):
        Trust(KEYS.public_file + Keys("another").public_file)


def test_a_key_that_has_expired_since_still_verifies():
    writer = Writer(KEYS.identity("east", not_after=NOW + 1)).add(Kind.START).add(Kind.SEAL)
    assert verdict(writer.journal) is Verdict.COMPLETE
