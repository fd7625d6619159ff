"""Exports of runs that were played in memory, and audits of them with controls."""

import io
import textwrap

from cellmesh.coordinator.audit.controls import rules
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.audit.review import Period, Review
from cellmesh.dsl.data import parse_text, parse_value
from cellmesh.journal import admin
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.checkpoints import sign_checkpoint
from cellmesh.journal.ledger import Frontier, admin_leaf
from cellmesh.journal.periods import MAGIC, Part, framed
from cellmesh.journal.signers import Signer
from tests.support.plays import KEYS

LEDGER = KEYS.identity("ledger", Purpose.LEDGER)


def record(act, subject, time, tenant="default", **detail):
    signer = Signer.of_root(KEYS.trust, KEYS.root)
    return admin.sign(
        signer, f"{subject}-{time}", time, admin.Act(act), tenant, subject, detail, admin.Actor()
    )


def export_of(*bundles, records=(), leaves=()):
    """Its ledger has the records and the further `leaves`, so runs are unanchored unless those name them."""
    leaves, tree = [*(admin_leaf(admin.hash_of(each)) for each in records), *leaves], Frontier()
    for leaf in leaves:
        tree, _ = tree.append(leaf)
    parts = [
        framed(Part.CERTIFICATE, LEDGER.certificate_bytes),
        framed(Part.CHECKPOINT, sign_checkpoint(LEDGER, tree.size, tree.root).encode()),
        *(framed(Part.LEAF, leaf) for leaf in leaves),
        *(framed(Part.ADMIN, each) for each in records),
        *(framed(Part.BUNDLE, bundle) + framed(Part.BUNDLE) for bundle in bundles),
    ]
    return b"".join([MAGIC, *parts, framed(Part.END)])


def controls(source):
    """From a file's text, or from a list of controls' settings."""
    if isinstance(source, str):
        return rules.read(parse_text(textwrap.dedent(source), "controls.yaml"))
    named = [{"name": f"control {number}"} | each for number, each in enumerate(source)]
    return rules.read(parse_value({"controls": named}, "controls"))


def reviewed(export, *settings, period=None, **options):
    review = Review(period or Period(), controls(settings) if settings else (), **options)
    return review.conclude(audit(io.BytesIO(export), KEYS.trust, None, observer=review))


def judged(bundle, require=None, **settings):
    """One control's result on one bundle, then its reasons."""
    found = reviewed(export_of(bundle), settings | ({"require": require} if require else {}))
    assert found.audit.verdict == "complete", found.audit
    [control] = found.controls
    reasons = [each.reason for each in control.breaches + control.unjudged] + control.unmatched
    return ": ".join([control.result, *reasons])
