"""Writes the test vectors of format 2 that are missing: `python -m tests.journal.make_vectors`."""

import json
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from cellmesh.coordinator.core.ids import run_id
from cellmesh.journal import admin, revocations, signatures
from cellmesh.journal.admin import Act
from cellmesh.journal.bundles import BundleWriter, Heading
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.encoding import digest
from cellmesh.journal.periods import MAGIC, Part, framed
from cellmesh.journal.pieces import joined
from cellmesh.journal.proofs import sign_receipt, sign_vote
from cellmesh.journal.records import Kind
from cellmesh.journal.signers import Signer
from tests.support.exports import export_of
from tests.support.journals import (
    NOW,
    STEP,
    WAIT,
    Keys,
    Writer,
    anchor,
    result,
    short_run,
    vote,
    write_bundle,
)

KEYS = Keys()


class Commits(Writer):
    """Its entries share a signature until `commit`, and its salts follow from their places."""

    signed = 0

    def append(self, record):
        if record.payload is not None and record.salt is None:
            record = replace(record, salt=digest(b"%d" % len(self.links))[:16])
        return super().append(record)

    def commit(self, beside=()):
        """`beside` are the last bodies of other runs' commits in its group."""
        links = self.links[self.signed :]
        signed, *_ = signatures.sign(self.key, [[link.signed[0] for link in links], *zip(beside)])
        self.links[self.signed :] = [
            replace(link, signed=each) for link, each in zip(links, signed, strict=True)
        ]
        self.signed = len(self.links)
        return self


def begun(keys=KEYS, order=b'{"order":"A-7"}'):
    writer = Commits(keys.identity("east"))
    writer.add(Kind.START, payload=order, detail={"format": 2, "label": "A-7"}, objects=(b"name: refund\n",))
    writer.add(Kind.INTENT, STEP, 1, payload=b'{"amount":90}')
    return writer.add(Kind.EXECUTING, STEP, 1, cell="pool-1").commit()


def whole(keys=KEYS):
    """Commits of 3, 3 and 4 entries, with a private detail, a takeover, a receipt, a vote and a child."""
    writer = begun(keys).hand_to(keys.identity("west"), 7).add(Kind.TAKEOVER)
    worker = keys.identity("pool", pool=True, member="pool-1")
    with patch("os.urandom", bytes):  # A receipt draws its own salt.
        writer.append(sign_receipt(worker, writer.run, writer.chain.intent(STEP), result()))
    writer.add(Kind.INTENT, WAIT, 1).commit()
    approver = keys.identity("approver", Purpose.PERSON, roles=["finance"])
    writer.append(sign_vote(approver, writer.run, writer.chain.intent(WAIT), vote()))
    writer.add(Kind.CHILD, WAIT, 1, detail={"run": "run-1-child"})
    writer.add(Kind.COMPLETED, WAIT, 1, outcome="approved")
    return writer.add(Kind.SEAL, outcome="completed", payload=b"true").commit()


def in_pieces(*journals, **heading):
    """A piece for each commit."""
    writer, chunks = BundleWriter(), []
    for journal in journals:
        headed = replace(Heading.of(journal), **heading)
        chunks += [chunk for piece in journal.commits() for chunk in writer.add(headed, piece)]
    return b"".join([*chunks, writer.finish()])


def vectors():
    """By name: the bundle, its verdict, its first bad entry and the rule that this breaks."""
    run, child = replace(whole().journal, anchor=anchor(KEYS, whole())), short_run(KEYS).journal
    signed, paid = run.entries, digest(bytes(16) + result().payload)
    unsigned = [(body, bytes(64)) for body, _ in signed[3:6]]
    forked = joined([begun(order=b"{}").journal, run.part(3)])
    unreceipted = begun().add(Kind.COMPLETED, STEP, 1, outcome="ok", cell="pool-1").commit()
    stale = begun().hand_to(KEYS.identity("west"), 1).add(Kind.TAKEOVER).commit()

    others = [short_run(KEYS, f"run-{number}").links[0].signed[0] for number in range(2, 7)]
    grouped = begun().add(Kind.CANCEL).add(Kind.SEAL, outcome="cancelled").commit(beside=others).journal
    astray = [(body, signature[:-32] + bytes(32)) for body, signature in grouped.entries[3:]]
    pathless = [(body, signature[:64]) for body, signature in grouped.entries[3:]]

    def with_entries(entries):
        return write_bundle([replace(run, entries=entries, anchor=None)])

    return {
        "complete": (in_pieces(run, child), "complete", None, None),
        "short": (write_bundle([child]), "complete", None, None),
        "redacted": (in_pieces(run.redacting([0, 4]), child), "redacted", None, None),
        "unsealed": (in_pieces(begun().journal), "valid_so_far", None, None),
        "other-root": (in_pieces(whole(Keys("other")).journal), "untrusted_key", 0, "certificate"),
        "after-seal": (in_pieces(whole().add(Kind.CANCEL).commit().journal), "invalid", 10, "seal"),
        "bad-signature": (with_entries(signed[:3] + unsigned + signed[6:]), "invalid", 5, "signature"),
        "grouped": (in_pieces(grouped), "complete", None, None),
        "wrong-path": (
            in_pieces(replace(grouped, entries=grouped.entries[:3] + astray)),
            *("invalid", 4, "signature"),
        ),
        "missing-path": (
            in_pieces(replace(grouped, entries=grouped.entries[:3] + pathless)),
            *("invalid", 4, "signature"),
        ),
        "cut-commit": (with_entries(signed[:5]), "invalid", 4, "signature"),
        "dropped-entry": (with_entries(signed[:4] + signed[5:]), "invalid", 4, "sequence"),
        "forked-chain": (in_pieces(forked), "invalid", 3, "previous"),
        "changed-payload": (
            in_pieces(replace(run, objects=run.objects | {paid: bytes(16) + b'{"paid":9}'})),
            *("invalid", 4, "object"),
        ),
        "stray-private-detail": (in_pieces(stray_detail()), "invalid", 0, "object"),
        "missing-receipt": (in_pieces(unreceipted.journal), "invalid", 3, "proof"),
        "stale-takeover": (in_pieces(stale.journal), "invalid", 3, "takeover"),
        "dropped-piece": (in_pieces(begun().journal, last=signed[-1][0]), "invalid", None, "bundle"),
        "hidden-redaction": (in_pieces(run.redacting([4]), redacted=False), "invalid", None, "bundle"),
        "cut-short": (in_pieces(run, child)[:-1], "invalid", None, "bundle"),
    }


def stray_detail():
    return Commits(KEYS.identity("east")).add(Kind.START, payload=b'1\0{"tenant":"other"}').commit().journal


def exports():
    """By name: an export with no runs, and its findings, each with its leaf."""
    root, cell = Signer.of_root(KEYS.trust, KEYS.root), Signer.of_cell(KEYS.identity("east"))

    def signed(signer, act, tenant=None, **detail):
        actor = admin.Actor(caller="ops") if tenant else admin.Actor(user="operator")
        return admin.sign(
            signer, run_id(NOW, digest(act.encode())[:10]), NOW, act, tenant, "ann", detail, actor
        )

    def revoked(place):
        body = {"mesh": root.mesh, "public": cell.key.public, "name": "east", "place": place, "time": NOW}
        return MAGIC + framed(
            Part.REVOCATION, b"".join(revocations.Revocation(v=1, **body).signed(KEYS.root))
        )

    def after_enrolment(record):
        return export_of(records=[signed(root, Act.ENROLL, purpose="person"), record])

    good = after_enrolment(added := signed(cell, Act.ADD_PERSON, "default", roles=["finance"]))
    part, stray = framed(Part.ADMIN, added), framed(Part.ADMIN, signed(cell, Act.REMOVE_PERSON, "default"))
    foreign = Signer.of_cell(Keys("other").identity("east"))
    untrusted = [["untrusted", 1]]
    return {
        "admin-complete": (good, []),
        "admin-dropped": (good.replace(part, b""), [["dropped", 1]]),
        "admin-changed": (good.replace(b"finance", b"kitchen"), [["dropped", 1], ["invented", None]]),
        "admin-invented": (good.replace(part, part + stray), [["invented", None]]),
        "admin-bad-signature": (after_enrolment(added[:-64] + bytes(64)), untrusted),
        "admin-other-root": (
            after_enrolment(signed(replace(foreign, mesh=root.mesh), Act.PUBLISH)),
            untrusted,
        ),
        "admin-needs-root": (after_enrolment(signed(cell, Act.LIFT_HOLD)), untrusted),
        "admin-above-clearance": (
            after_enrolment(signed(replace(cell, clearance="secret"), Act.PUBLISH)),
            untrusted,
        ),
        "admin-revoked-later": (good.replace(MAGIC, revoked(2)), []),
        "admin-revoked-before": (good.replace(MAGIC, revoked(1)), untrusted),
        "admin-changed-leaf": (good.replace(admin.hash_of(added), bytes(32)), [["problem", None]]),
    }


if __name__ == "__main__":
    folder, verdicts = Path(__file__).parent / "vectors" / "2", {}
    folder.mkdir(exist_ok=True)
    (folder / "root.pub").write_text(KEYS.public_file)
    for name, (bundle, *found) in sorted(vectors().items()):
        if not (file := folder / f"{name}.bundle").exists():
            file.write_bytes(bundle)
        verdicts[f"{name}.bundle"] = dict(zip(("verdict", "seq", "rule"), found, strict=True))
    for name, (export, findings) in sorted(exports().items()):
        (folder / f"{name}.export").write_bytes(export)
        verdicts[f"{name}.export"] = {"verdict": "invalid" if findings else "complete", "findings": findings}
    (folder / "verdicts.json").write_text(json.dumps(verdicts, indent=2) + "\n")
