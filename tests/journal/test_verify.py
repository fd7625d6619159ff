import itertools
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cellmesh.journal import bundles, pieces
from cellmesh.journal.bundles import FORMAT_1_MAGIC, MAGIC, read_bundle
from cellmesh.journal.compression import zstd
from cellmesh.journal.encoding import digest
from cellmesh.journal.reader import Invalid, Rule, decode
from cellmesh.journal.records import Kind
from cellmesh.journal.verify import Verdict, verify
from tests.support.journals import NOW, Keys, Writer, anchor, short_run, unpacked, whole_run, write_bundle

KEYS = Keys()
WRITER = whole_run(KEYS)
RUN = replace(WRITER.journal, anchor=anchor(KEYS, WRITER))
CHILD = short_run(KEYS).journal
BUNDLE = write_bundle([RUN, CHILD])
CONTENT = unpacked(BUNDLE)


def packed(content):
    return MAGIC + (frame := zstd.compress(content)) + digest(frame)


def report(*journals):
    return verify(write_bundle(journals), KEYS.trust)


def test_an_honest_bundle_is_complete_and_says_who_signed():
    found = verify(BUNDLE, KEYS.trust)
    run, child = found.runs
    assert (found.verdict, found.problem) == (Verdict.COMPLETE, None)
    assert (run.coordinators, run.provers) == (("east", "west"), ("approver", "pool-1"))
    assert (run.entries, run.outcome, run.children) == (10, "completed", (child.run,))
    assert (run.checkpoint.size, child.checkpoint) == (3, None)
    assert read_bundle(BUNDLE) == [RUN, CHILD]


def test_a_run_or_child_without_a_seal_is_valid_so_far():
    unsealed = Writer(KEYS.identity("east"), CHILD.run).add(Kind.START)
    journal = replace(unsealed.journal, anchor=anchor(KEYS, unsealed, Kind.START))
    assert report(journal).verdict is report(RUN, journal).verdict is Verdict.VALID_SO_FAR


def test_an_unknown_root_is_untrusted_and_not_tampering():
    found = verify(BUNDLE, Keys("other").trust)
    assert (found.verdict, found.problem.seq) == (Verdict.UNTRUSTED_KEY, 0)


def test_a_key_that_has_since_expired_still_verifies():
    writer = Writer(KEYS.identity("east", not_after=NOW + 1)).add(Kind.START).add(Kind.SEAL)
    assert report(writer.journal).verdict is Verdict.COMPLETE


def test_no_changed_byte_of_a_whole_bundle_verifies():
    for at, byte in list(enumerate(CONTENT))[::3]:
        changed = CONTENT[:at] + bytes([byte ^ 1 << at % 8]) + CONTENT[at + 1 :]
        assert verify(packed(changed), KEYS.trust).problem is not None, at


def test_no_flipped_bit_of_a_short_bundle_verifies():
    data = write_bundle([Writer(KEYS.identity("east")).add(Kind.START, payload=b"1").journal.redacting([0])])
    data = unpacked(data)
    for at, byte in enumerate(data):
        for bit in range(8):
            changed = data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :]
            assert verify(packed(changed), KEYS.trust).problem is not None, (at, bit)


@given(st.integers(0, len(BUNDLE)), st.integers(0, 40), st.binary(max_size=40))
def test_no_splice_verifies(at, cut, inserted):
    changed = BUNDLE[:at] + inserted + BUNDLE[at + cut :]
    assert (verify(changed, KEYS.trust).problem is None) == (changed == BUNDLE)


def test_a_dropped_repeated_swapped_or_foreign_entry_is_named():
    entries = RUN.entries

    def first_bad(changed, objects=RUN.objects):
        found = report(replace(RUN, entries=changed, objects=objects, anchor=None))
        assert found.verdict is Verdict.INVALID
        return found.problem.seq

    for seq in range(len(entries)):
        assert first_bad(entries[:seq] + entries[seq + 1 :]) == (seq if seq < len(entries) - 1 else None)
        assert first_bad(entries[: seq + 1] + entries[seq:]) == seq + 1
    for one, other in combinations(range(len(entries)), 2):
        swapped = list(entries)
        swapped[one], swapped[other] = swapped[other], swapped[one]
        assert first_bad(swapped) == one
    for foreign in (whole_run(KEYS, "run-2").journal, whole_run(KEYS).journal):
        for seq in range(1, len(entries)):
            changed = [*entries[:seq], foreign.entries[seq], *entries[seq + 1 :]]
            assert first_bad(changed, RUN.objects | foreign.objects) == seq


def test_a_changed_or_missing_payload_names_its_entry():
    address = decode(RUN.entries[4][0]).output_hash
    missing = {other: data for other, data in RUN.objects.items() if other != address}
    for objects in (missing, missing | {address: bytes(16) + b"0"}):
        problem = report(replace(RUN, objects=objects)).problem
        assert (problem.seq, problem.rule) == (4, Rule.OBJECT)


def test_redaction_removes_the_payload_and_lists_the_entry():
    data = write_bundle([RUN.redacting([0, 4])])
    found = verify(data, KEYS.trust)
    assert (found.verdict, found.runs[0].redacted) == (Verdict.REDACTED, (0, 4))
    assert b'"paid"' in CONTENT and b'"paid"' not in unpacked(data)


def test_a_document_cannot_be_redacted():
    document = digest(b"name: refund\n")
    objects = {address: data for address, data in RUN.objects.items() if address != document}
    assert report(replace(RUN, objects=objects, redacted=frozenset({document}))).verdict is Verdict.INVALID


@pytest.mark.parametrize(
    ("journals", "reason"),
    [
        ([replace(RUN, objects=RUN.objects | {digest(b"x"): b"x"})], "no entry names"),
        ([replace(RUN, redacted=frozenset({digest(b"x")}))], "listed as redacted"),
        ([replace(RUN, redacted=RUN.redacting([0]).redacted)], "listed as redacted"),
        ([RUN, CHILD, CHILD], "twice"),
        ([RUN, short_run(KEYS, "run-2").journal], "not a child"),
        ([replace(CHILD, anchor=RUN.anchor)], "inclusion proof"),
        ([replace(RUN, anchor=anchor(KEYS, WRITER, Kind.START))], "inclusion proof"),
    ],
)
def test_nothing_rides_along_unchecked(journals, reason):
    found = report(*journals)
    assert found.verdict is Verdict.INVALID and reason in found.problem.message


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a cellmesh bundle"),
        (b"cellmesh bundle 3\n", "newer cellmesh"),
        (FORMAT_1_MAGIC + b"\xff" * 4, "holds 1 to"),
        (FORMAT_1_MAGIC + b"\0\0\0\1\0\0\0\1r" + b"\xff" * 4, "cut short"),
        (MAGIC + b"\xff" * 40, "damaged"),
        (BUNDLE[:-1], "cut short"),
        (BUNDLE[:-32] + bytes(32), "does not match its hash"),
        (BUNDLE + b"\n", "follow the end"),
        (BUNDLE + zstd.compress(b""), "follow the end"),
        (packed(CONTENT[:9]), "holds 1 to"),
        (packed(CONTENT[9:]), "begin with its revocations"),
        (packed(CONTENT + CONTENT[:9]), "out of order"),
        (write_bundle([RUN], [(b"", bytes(64))]), "not valid CBOR"),
        (write_bundle([replace(RUN, entries=[(b"\x81" * 500_000, bytes(64))])]), "not valid CBOR"),
        (write_bundle([replace(RUN, entries=[(bytes(2**20 + 1), bytes(64))])]), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_bundle_is_invalid_with_a_reason(data, reason):
    found = verify(data, KEYS.trust)
    assert found.verdict is Verdict.INVALID and reason in found.problem.message


def test_a_bundle_is_read_from_a_path_or_from_chunks_of_any_size(tmp_path):
    (file := tmp_path / "bundle").write_bytes(BUNDLE)
    for source in (file, str(file), (bytes([byte]) for byte in BUNDLE)):
        assert verify(source, KEYS.trust) == verify(BUNDLE, KEYS.trust)


def test_a_run_in_many_pieces_has_the_same_report_and_none_of_them_can_go(monkeypatch):
    whole = report(redacted := RUN.redacting([4]), CHILD)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    assert report(redacted, CHILD) == whole
    some = pieces.cut(redacted)
    assert len(some) == len(RUN.entries)
    for gone in range(len(some)):
        writer, heading = bundles.BundleWriter(), bundles.Heading.of(redacted)
        chunks = [chunk for piece in some[:gone] + some[gone + 1 :] for chunk in writer.add(heading, piece)]
        assert verify([*chunks, writer.finish()], KEYS.trust).verdict is Verdict.INVALID


def test_a_bomb_is_given_up_at_its_first_piece():
    def endless():
        writer, heading = bundles.BundleWriter(), bundles.Heading.of(CHILD)
        for given.count in itertools.count():
            yield from writer.add(heading, pieces.Journal(CHILD.run, [(bytes(2**20), bytes(64))], {}))

    given = SimpleNamespace()
    assert verify(endless(), KEYS.trust).problem.seq == 0 and given.count < 3


def test_a_further_check_sees_each_entry_and_can_refuse():
    seen = []

    class Replay:
        def __init__(self, journal, trust):
            self.run = journal.run

        def entry(self, entry):
            seen.append(entry.seq)

        def end(self):
            if self.run == CHILD.run:
                raise Invalid(1, "quorum", "too few votes")

    found = verify(BUNDLE, KEYS.trust, Replay)
    assert seen == [*range(10), 0, 1]
    assert (found.verdict, found.problem.run, found.problem.rule) == (Verdict.INVALID, CHILD.run, "quorum")
