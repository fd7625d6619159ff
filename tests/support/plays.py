"""Runs played in memory with real keys: honestly through the core, or with forged entries."""

import os
import textwrap

from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.core.origin import Origin, Parent
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.plans import Plan, plans_for
from cellmesh.dsl.load import load_text
from cellmesh.dsl.values import encode
from cellmesh.executors.machine import Result
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.proofs import sign_receipt, sign_vote
from cellmesh.journal.records import Kind, Record
from tests.support.journals import NOW, Keys, Writer, write_bundle

KEYS = Keys()
EU = {"topology": {"region": "eu"}, "clearance": "secret"}
EAST, WEST, VAULT = (KEYS.identity(name, **EU) for name in ("east", "west", "vault"))
ORDER = {"order": "A-7", "amount": 900, "harm": 0.1}

REFUND = """
cellmesh: 1
metadata:
  name: refund
  description: Pay a customer back. Two people from finance sign off a large refund.
  inputs: {type: object, required: [order, amount]}
  placement: {topology: {region: eu}}
  timeout: 7d
nodes:
  assess: {type: skill, skill: assess, input: {order: "${{ input.order }}"}}
  fair: {type: gate, effects: {customer: 0.5, shop: "${{ -input.harm }}"}}
  large: {type: conditional, if: input.amount > 500}
  sign_off:
    type: human_approval
    approvers: [role:finance]
    two_person: true
    timeout: 30d
    title: Refund of order ${{ input.order }}
    show: {amount: "${{ input.amount }}", customer: "${{ nodes.assess.customer }}"}
  cleared: {type: join, strategy: any}
  pay:
    type: skill
    skill: pay
    input: {to: "${{ nodes.assess.customer }}"}
    placement: {clearance: confidential}
edges:
  - {from: assess, to: fair}
  - {from: fair, to: large}
  - {from: large, to: sign_off, case: true}
  - {from: large, to: cleared, case: false}
  - {from: sign_off, to: cleared}
  - {from: cleared, to: pay}
"""


def document(text):
    return load_text(textwrap.dedent(text), NODE_TYPES)


def at(node):
    return ((node, None),)


def person(name, roles=("finance",), keys=KEYS):
    return keys.identity(name, Purpose.PERSON, roles=roles)


class Play:
    """`until=(kind, node)` stops signing the core's records just before that one, which is `withheld`."""

    def __init__(self, workflow, input=None, *, run="run-1", coordinator=EAST, until=None, **origin):
        self.workflow = document(workflow) if isinstance(workflow, str) else workflow
        self.origin = Origin(**{"workflow": self.workflow.name, "digest": self.workflow.digest} | origin)
        self.now, self.until, self.withheld = NOW, until, None
        self.coordinator, self.writer = coordinator, Writer(coordinator, run)
        self.start = self.origin.start(self.workflow, {} if input is None else input, NOW, os.urandom(16))
        self.core = Run(run, plans_for(KEYS.trust.levels).of(self.origin, self.workflow), self.start)
        self._sign()

    def _sign(self):
        while self.core.advance():
            pass
        for record in self.core.take_records():
            if self.until == (record.kind, record.path[-1][0] if record.path else None):
                self.withheld = self.withheld or record
            if self.withheld is None:
                self.writer.append(record)

    def apply(self, record):
        self.core.apply(record)
        self._sign()
        return self

    def forge(self, record):
        """Sign a record that the core never sees. Gives its sequence number."""
        return self.writer.append(record).links[-1].seq

    def placing(self, node, cell=None):
        cell = cell or self.coordinator
        pinned = () if cell is self.coordinator else (cell.certificate_bytes,)
        return Record(Kind.EXECUTING, self.now, at(node), 1, cell=cell.name, objects=pinned)

    def report(self, node, output=None, cell=None, code=None):
        cell = cell or self.coordinator
        record = closing(Result(output), self.now, at(node), 1, cell.name, code=code)
        if cell is self.coordinator:
            return record
        return sign_receipt(cell, self.writer.run, self.writer.chain.intent(at(node)), record)

    def work(self, node, output=None, cell=None):
        self.now += 1000
        return self.apply(self.placing(node, cell)).apply(self.report(node, output, cell))

    def ballot(self, who, node="sign_off", outcome="approved", comment="", signed=True):
        shown = self.core.request_at(at(node)).detail.shown
        detail = {"voter": who.name, "roles": list(who.certificate.roles), "shown": shown}
        detail["scheme"] = "signature" if signed else "presence"
        record = Record(Kind.VOTE, self.now, at(node), 1, outcome, None, detail, encode({"comment": comment}))
        return (
            sign_vote(who, self.writer.run, self.writer.chain.intent(at(node)), record) if signed else record
        )

    def vote(self, who, **options):
        self.now += 600_000
        return self.apply(self.ballot(who, **options))

    def migration(self, text):
        return self.core.migration(document(text), self.now, {"by": "admin"}, published=False)

    def migrate(self, text):
        return self.apply(self.migration(text))

    def hand_to(self, identity, epoch):
        self.coordinator = identity
        self.writer.hand_to(identity, epoch).add(Kind.TAKEOVER, time=self.now)
        return self

    def child(self, node, input=None, **changes):
        """The child run that a step waits for, begun as the driver would begin it."""
        launched = self.core.request_at(at(node))
        origin = {
            "parent": Parent(self.writer.run, at(node), 1),
            "inherited": Plan(self.workflow, self.origin, KEYS.trust.levels).needs.for_child(launched.node),
            "initiator": self.origin.initiator,
        }
        workflow = changes.pop("document", launched.workflow)
        return Play(workflow, input or launched.input, run=launched.detail.run, **origin | changes)

    def hear(self, node, child, told=None, **changes):
        ended = Record(
            Kind.CHILD_ENDED,
            self.now,
            at(node),
            1,
            child.core.verdict.value,
            payload=encode(child.core.ending),
        )
        detail = {"run": self.core.request_at(at(node)).detail.run, "seal": child.writer.links[-1].hash}
        return self.apply(replace(ended, detail=detail | (told or {}), **changes))

    @property
    def journal(self):
        return self.writer.journal

    @property
    def last(self):
        return self.writer.links[-1].seq

    def bundle(self, *children):
        return write_bundle([play.journal for play in (self, *children)])

    def verdict(self, *children, **options):
        return verify(self.bundle(*children), KEYS.trust, **options)


def redacted(play):
    """The verdict once its input is gone, so that nothing can be replayed."""
    return verify(write_bundle([play.journal.redacting([0])]), KEYS.trust)


def awaiting_votes(**options):
    play = Play(REFUND, ORDER, initiator="clerk", **options)
    return play.work("assess", {"customer": "customer-4711@example.org"})


def refunded(**options):
    """With a takeover, a signed and an unsigned vote, and a receipt."""
    play = awaiting_votes(**options).vote(person("treasurer"), comment="Matches the invoice.")
    play.hand_to(WEST, 7).vote(person("controller"), signed=False)
    return play.work("pay", {"paid": 900}, VAULT)
