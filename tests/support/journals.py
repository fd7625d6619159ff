"""A mesh's keys in memory, and journals written with them."""

from msgspec import Struct

from cellmesh.journal import signatures
from cellmesh.journal.anchors import Anchor
from cellmesh.journal.bundles import MAGIC, BundleWriter, Heading
from cellmesh.journal.certificates import Identity, Purpose, Trust, certify, root_text
from cellmesh.journal.chain import Chain, Draft
from cellmesh.journal.checkpoints import sign_checkpoint
from cellmesh.journal.compression import zstd
from cellmesh.journal.encoding import digest
from cellmesh.journal.keys import Key
from cellmesh.journal.ledger import Frontier, inclusion_proof, leaf
from cellmesh.journal.pieces import Journal, cut
from cellmesh.journal.proofs import sign_receipt, sign_vote
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.redaction import select

NOW = 1_700_000_000_000
STEP = (("pay", None),)
WAIT = (("items", 2), ("approve", None))


class Keys:
    """Every key follows from the seed and its name."""

    def __init__(self, seed="mesh"):
        self.seed = seed
        self.root = Key(digest(seed.encode()))
        self.public_file = root_text(self.root)
        self.trust = Trust(self.public_file)

    def identity(self, name, purpose=Purpose.CELL, *, member=None, **fields):
        key = Key(digest(f"{self.seed}/{name}".encode()))
        certificate = certify(self.root, purpose=purpose, name=name, public=key.public, **fields)
        return Identity.of(key, certificate, member)


class Link(Struct):
    seq: int
    hash: bytes
    signed: tuple
    objects: dict


class Writer:
    """Signs whatever it is told to, honest or not."""

    def __init__(self, identity, run="run-1", epoch=1):
        self.run, self.key = run, identity.key
        self.chain = Chain(identity, run, epoch)
        self.links = []

    def append(self, record):
        """As a commit by itself."""
        self.chain.link(record, draft := Draft())
        [[signed]] = signatures.sign(self.key, [draft.bodies])
        self.links.append(Link(self.chain.seq, self.chain.hash, signed, draft.objects))
        return self

    def add(self, kind, path=(), attempt=0, *, time=NOW, **fields):
        return self.append(Record(kind, time, path, attempt, **fields))

    def hand_to(self, identity, epoch):
        self.key, self.chain = identity.key, Chain(identity, self.run, epoch, self.chain.head)
        return self

    @property
    def journal(self):
        objects = {address: data for link in self.links for address, data in link.objects.items()}
        return Journal(self.run, [link.signed for link in self.links], objects)

    def read(self, trust):
        reader = Reader(trust, self.run, self.journal.objects)
        return [reader.read(link.signed) for link in self.links]


def write_bundle(journals, revocations=()):
    """From whole journals."""
    writer, chunks = BundleWriter(revocations), []
    for journal in journals:
        heading = Heading.of(journal)
        chunks += (chunk for piece in cut(journal) for chunk in writer.add(heading, piece))
    return b"".join([*chunks, writer.finish()])


def unpacked(bundle):
    """What a bundle holds, decompressed."""
    return zstd.ZstdDecompressor().decompress(bundle.removeprefix(MAGIC))


def selected(journals, choice):
    async def pieces():
        for journal in journals:
            yield journal

    try:
        select(pieces, choice).send(None)
    except StopIteration as ended:
        return ended.value


def result(attempt=1, path=STEP):
    return Record(Kind.COMPLETED, NOW, path, attempt, "ok", payload=b'{"paid":90}')


def vote(**changes):
    detail = {"voter": "approver", "roles": ["finance"], "shown": digest(b"shown"), "scheme": "signature"}
    return Record(Kind.VOTE, NOW, WAIT, 1, "approved", detail=detail | changes)


def whole_run(keys, run="run-1"):
    """With a takeover, a receipt from a pool's cell, a signed vote and a child."""
    writer = Writer(keys.identity("east"), run)
    writer.add(Kind.START, payload=b'{"order":"A-7"}', objects=(b"name: refund\n",))
    writer.add(Kind.INTENT, STEP, 1, payload=b'{"amount":90}')
    writer.add(Kind.EXECUTING, STEP, 1, cell="pool-1")
    writer.hand_to(keys.identity("west"), 7).add(Kind.TAKEOVER)
    worker = keys.identity("pool", pool=True, member="pool-1")
    writer.append(sign_receipt(worker, run, writer.chain.intent(STEP), result()))
    writer.add(Kind.INTENT, WAIT, 1)
    approver = keys.identity("approver", Purpose.PERSON, roles=["finance"])
    writer.append(sign_vote(approver, run, writer.chain.intent(WAIT), vote()))
    writer.add(Kind.CHILD, WAIT, 1, detail={"run": f"{run}-child"})
    writer.add(Kind.COMPLETED, WAIT, 1, outcome="approved")
    return writer.add(Kind.SEAL, outcome="completed", payload=b"true")


def short_run(keys, run="run-1-child"):
    return Writer(keys.identity("east"), run).add(Kind.START).add(Kind.SEAL, outcome="completed")


def anchor(keys, writer, kind=Kind.SEAL):
    entry = writer.links[-1 if kind is Kind.SEAL else 0]
    tree, stored = Frontier(), {}
    for data in (b"earlier", leaf(writer.run, kind, entry.hash), b"later"):
        tree, completed = tree.append(data)
        stored |= completed
    ledger = keys.identity("ledger", Purpose.LEDGER)
    signed = sign_checkpoint(ledger, tree.size, tree.root)
    return Anchor.of(keys.trust, ledger.certificate_bytes, signed, 1, inclusion_proof(stored.get, 1, 3))
