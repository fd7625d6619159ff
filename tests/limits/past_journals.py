"""Journals, bundles, certificates and stores."""

import json

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit import timeline
from cellmesh.journal import (
    bundles,
    certificates,
    checkpoints,
    encoding,
    proofs,
    redaction,
    revocations,
    verify,
)
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.frames import FrameWriter
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store import blobs, contract, groups
from cellmesh.journal.store.addresses import open_blobs, open_store
from cellmesh.journal.store.contract import Put, StoreError
from tests.limits.stated import async_edge, edge, elsewhere, nested, stated
from tests.support.cli import Cli
from tests.support.journals import NOW, Keys, Writer, short_run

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
        bundles.open_bundle(
            bundles.write_bundle([JOURNAL], [(n.to_bytes(4), bytes(64)) for n in range(count)])
        )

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


@stated("A bundle", bundles.MAX_BUNDLE_SIZE)
def test_bundle(most, tmp_path):
    (tmp_path / "root.pub").write_text(KEYS.public_file)
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate(most + 1)
    assert f"{most:,}" in Cli(tmp_path)("verify", "large", "--root", "root.pub", status=2).stderr


@stated("Runs in a bundle", bundles.MAX_RUNS)
def test_bundle_runs(most):
    with pytest.raises(Malformed, match="a bundle holds"):
        bundles.write_bundle([JOURNAL] * (most + 1))
    with pytest.raises(Malformed, match="a bundle holds"):
        bundles.open_bundle(bundles.MAGIC + (most + 1).to_bytes(4))


@stated("A run's id in a bundle", bundles.MAX_RUN_ID_SIZE)
def test_run_id(most):
    def read(size):
        bundles.open_bundle(bundles.write_bundle([replace(JOURNAL, run="x" * size)]))

    edge(read, most, Malformed, "a run id is over")


@stated("A run's anchor", bundles.MAX_ANCHOR_SIZE)
def test_anchor(most):
    frames = FrameWriter(bundles.MAGIC)
    frames.number(1)
    frames.sized(b"run")
    frames.signed(JOURNAL.entries)
    frames.objects({})
    frames.hashes([])
    frames.sized(bytes(most + 1))
    with pytest.raises(Malformed, match="over the limit"):
        bundles.open_bundle(frames.finish())


@stated("Times that a run's entries read its objects", verify.MAX_REREADING)
def test_rereading(most):
    def problem(times):
        writer, large = written(), b'"%s"' % (b"x" * 100_000)
        for _ in range(times):
            writer.add(Kind.VARIABLE, payload=large, salt=bytes(16))
        return verify.verify(bundles.write_bundle([writer.journal]), KEYS.trust).problem

    assert problem(most) is None and "again and again" in str(problem(most + 1))


@stated("Values that `--copies` traces", redaction.MAX_COPIED_VALUES)
def test_copies(most):
    def select(count):
        journal = written(
            Kind.SEAL, outcome="completed", payload=json.dumps([*range(1000, 1000 + count)]).encode()
        )
        redaction.select([journal.journal], redaction.Choice(entries=[1], copies=True))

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
    "Rows of a table in a report",
    timeline.MAX_ROWS,
    "coordinator/audit/test_page.py::a_long_run_says_how_much_it_leaves_out",
)
