"""Journals, bundles, certificates and stores."""

import json

import pytest
from msgspec.structs import replace

from cellmesh.cell.service.runs import exports
from cellmesh.coordinator.audit import timeline
from cellmesh.journal import (
    anchors,
    bundles,
    certificates,
    checkpoints,
    compression,
    encoding,
    levels,
    pieces,
    proofs,
    redaction,
    revocations,
    verify,
)
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store import blobs, contract, groups
from cellmesh.journal.store.addresses import open_blobs, open_store
from cellmesh.journal.store.contract import Put, StoreError
from tests.limits.stated import async_edge, edge, elsewhere, nested, stated
from tests.support.journals import NOW, Keys, Writer, selected, short_run, write_bundle

KEYS = Keys()
JOURNAL = short_run(KEYS).journal


def written(kind=Kind.TIMER, **fields):
    return Writer(KEYS.identity("east")).add(Kind.START).add(kind, **fields)


@stated("The body of an entry, proof or record", encoding.MAX_BODY_SIZE)
def test_body(most):
    frame = len(written(outcome="x" * 100_000).links[-1].signed[0]) - 100_000
    edge(lambda n: written(outcome="x" * (n - frame)), most, Malformed, "over the limit")


@stated("Nesting of an entry's `detail`", encoding.MAX_DEPTH)
def test_detail(most):
    edge(lambda n: written(detail={"a": nested(n - 1)}), most, Malformed, "nested more")


@stated("Objects of one record", proofs.MAX_RECORD_OBJECTS)
def test_record_objects(most):
    def read(count):
        proofs.decode_record(proofs.encode_record(Record(Kind.TIMER, NOW, objects=(b"",) * count)))

    edge(read, most, Malformed, "objects")


@stated("A certificate", certificates.MAX_CERTIFICATE_SIZE)
def test_certificate(most):
    frame = len(KEYS.identity("a", topology={"z": "x" * 1000}).certificate_bytes) - 1000 - 64
    edge(lambda n: KEYS.identity("a", topology={"z": "x" * (n - frame)}), most, Malformed, "over the limit")


@stated("A name in a certificate", certificates.MAX_NAME_LENGTH)
def test_name(most):
    edge(lambda n: KEYS.identity("x" * n), most, Malformed, "cannot be a name")


@stated("Root keys that a mesh has had", certificates.MAX_ROOTS)
def test_roots(most):
    edge(lambda n: certificates.Trust(KEYS.public_file * n), most, Malformed, "roots")


elsewhere(
    "Level keys, current and retired",
    levels.MAX_KEYS,
    "cell/home/test_level_keys.py::as_many_keys_as_a_mesh_may_have_fit_in_a_certificate",
)


@stated("A revocation", revocations.MAX_REVOCATION_SIZE)
def test_revocation(most):
    def body(size):
        fields = {"v": 1, "mesh": "m", "public": bytes(32), "name": "x" * size, "place": 0, "time": 0}
        return revocations.Revocation(**fields).signed(KEYS.root)[0]

    frame = len(body(1000)) - 1000
    edge(lambda n: revocations.parse(body(n - frame)), most, Malformed, "over the limit")


@stated("Revocations", revocations.MAX_REVOCATIONS)
def test_revocations(most):
    def read(count):
        bundles.open_bundle(write_bundle([JOURNAL], [(n.to_bytes(4), bytes(64)) for n in range(count)]))

    edge(read, most, Malformed, "revocations")


def note(size=1, signatures=1):
    text = "x" * size + "\n"
    signed = checkpoints.note(text, "n", KEYS.root.public, bytes(64))
    return signed + signed.rpartition("\n\n")[2].replace("— n ", "— other ") * (signatures - 1)


def open_note(signed):
    """Only a note within the limits gets as far as its signature, which is not a real one."""
    with pytest.raises((Malformed, certificates.Untrusted)) as caught:
        checkpoints.open_note(signed, "nobody", KEYS.root.public)
    if not isinstance(caught.value, certificates.Untrusted):
        raise caught.value


@stated("A checkpoint's note", checkpoints.MAX_NOTE_SIZE)
def test_note(most):
    edge(lambda n: open_note(note(n - len(note(0)))), most, Malformed, "over the limit")


@stated("Signatures on a note", checkpoints.MAX_SIGNATURES)
def test_signatures(most):
    edge(lambda n: open_note(note(signatures=n)), most, Malformed, "signatures, not")


@stated("A bundle of format 1", bundles.MAX_FORMAT_1_SIZE)
def test_bundle(most):
    chunks = [bundles.FORMAT_1_MAGIC, *[bytes(2**20)] * (most // 2**20)]
    assert f"{most:,}" in verify.verify(chunks, KEYS.trust).problem.message


@stated("A part of a bundle, decompressed", compression.MAX_PART_SIZE)
def test_part(most):
    def announce(size):
        list(compression.PartReader().feed(compression.compress(b"\2" + size.to_bytes(4))))

    edge(announce, most, Malformed, "over the limit")


@stated("The window of a bundle's compression", 2**compression.WINDOW_LOG)
def test_window(most):
    def read(window):
        options = {compression.zstd.CompressionParameter.window_log: (window - 1).bit_length()}
        stream = compression.zstd.ZstdCompressor(options=options)
        list(compression.PartReader().feed(stream.compress(bytes(5)) + stream.flush()))

    edge(read, most, Malformed, "too large a window")


@stated("Entries, or objects, in a piece of a bundle", pieces.MAX_PIECE_ITEMS)
def test_piece_items(most):
    def read(count):
        pieces.Journal.decode(
            "run", b"".join(pieces.Journal("run", [(b"", bytes(64))] * count, {}).fragments())
        )

    edge(read, most, Malformed, "over the limit")


@stated("The entries of a piece, together", pieces.MAX_PIECE_ENTRY_BYTES)
def test_piece_entries(most):
    def read(size):
        pieces.Journal.decode(
            "run", b"".join(pieces.Journal("run", [(bytes(size), bytes(64))], {}).fragments())
        )

    edge(read, most, Malformed, "over the limit")


@stated("The documents and certificates of a run in a bundle", verify.MAX_PINNED_BYTES, 100_000)
def test_pinned(most, monkeypatch):
    def check(size):
        journal = written(objects=(bytes(size - len(KEYS.identity("east").certificate_bytes)),)).journal
        if problem := verify.verify(write_bundle([journal]), KEYS.trust).problem:
            raise Malformed(problem.message)

    monkeypatch.setattr(verify, "MAX_PINNED_BYTES", most)
    edge(check, most, Malformed, "over the limit")


@stated("Runs in a bundle", bundles.MAX_RUNS)
def test_bundle_runs(most, monkeypatch):
    with pytest.raises(Malformed, match="a bundle holds"):
        bundles.open_bundle(bundles.FORMAT_1_MAGIC + (most + 1).to_bytes(4))
    three = write_bundle(journals := [replace(JOURNAL, run=run) for run in "abc"])
    monkeypatch.setattr(bundles, "MAX_RUNS", 2)
    for past in (lambda: write_bundle(journals), lambda: bundles.read_bundle(three)):
        with pytest.raises(Malformed, match="a bundle holds"):
            past()


@stated("A run's id in a bundle", bundles.MAX_RUN_ID_SIZE)
def test_run_id(most):
    def read(size):
        bundles.read_bundle(write_bundle([replace(JOURNAL, run="x" * size)]))

    edge(read, most, Malformed, "a run id is over")


@stated("A run's anchor", anchors.MAX_ANCHOR_SIZE)
def test_anchor(most):
    with pytest.raises(Malformed, match="over the limit"):
        anchors.Anchor.decode(bytes(most + 1))


@stated("Times that a run's entries read its objects", verify.MAX_REREADING)
def test_rereading(most):
    def problem(times):
        writer, large = written(), b'"%s"' % (b"x" * 100_000)
        for _ in range(times):
            writer.add(Kind.VARIABLE, payload=large, salt=bytes(16))
        return verify.verify(write_bundle([writer.journal]), KEYS.trust).problem

    assert problem(most) is None and "again and again" in str(problem(most + 1))


@stated("Values whose copies a redaction traces", redaction.MAX_COPIED_VALUES)
def test_copies(most):
    def select(count):
        journal = written(
            Kind.SEAL, outcome="completed", payload=json.dumps([*range(1000, 1000 + count)]).encode()
        )
        selected([journal.journal], redaction.Choice(entries=[1], copies=True))

    edge(select, most, Malformed, "copies are traced")


@pytest.fixture
async def store(tmp_path):
    opened = await open_store(str(tmp_path / "store.db"))
    yield opened
    await opened.close()


@stated("Conditions and writes of a commit", contract.MAX_COMMIT_OPERATIONS)
async def test_operations(most, store):
    def commit(count):
        return store.commit([Put(str(n), b"") for n in range(count)])

    await async_edge(commit, most, StoreError, "operations")


@stated("A commit", contract.MAX_COMMIT_BYTES)
async def test_commit(most, store):
    await async_edge(lambda n: store.commit([Put("k", bytes(n - 1))]), most, StoreError, "bytes; the limit")


@stated("A key in the store", groups.MAX_KEY_BYTES)
async def test_key(most, store):
    await async_edge(lambda n: store.commit([Put("k" * n, b"")]), most, StoreError, "a key of")


@stated("Commits waiting in one process", groups.MAX_WAITING_COMMITS)
async def test_waiting(most):
    waiting, writes = groups.Waiting("the store", lambda *_: True), [Put("k", b"")]
    for _ in range(most - 1):
        waiting.add(writes, ())
    edge(lambda _: waiting.add(writes, ()), most, contract.Unavailable, "not keeping up")


@stated("A blob's name", blobs.MAX_NAME_LENGTH)
async def test_blob_name(most, tmp_path):
    def put(size):
        return open_blobs(str(tmp_path)).put(("b" * 199 + "/") * (size // 200) + "b" * (size % 200), b"")

    await async_edge(put, most, StoreError, "not a blob name")


elsewhere(
    "Exports of over 1 MiB that a cell serves at once",
    exports.MAX_LARGE_EXPORTS,
    "cell/api/test_exports.py::a_cell_serves_only_so_many_large_exports_at_once",
)
elsewhere(
    "Rows of a table in a report",
    timeline.MAX_ROWS,
    "coordinator/audit/test_page.py::a_long_run_says_how_much_it_leaves_out",
)
