"""The promises, checked at every commit and every effect, from outside the cells."""

from collections import ChainMap, Counter, defaultdict
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from cellmesh.coordinator.core.step import MAX_LOSSES
from cellmesh.coordinator.runs import data_keys, keys, snapshots, summaries
from cellmesh.journal import entries
from cellmesh.journal.certificates import Untrusted
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Kind, path_text
from cellmesh.journal.segments import unpack
from cellmesh.journal.store.contract import Put
from tests.simulation.documents import BAIT, CLASSIFIED, GUARDED

INTENT = ContextVar("intent")
"""Of the attempt that a task performs."""
OWNERS = ContextVar("owners")
"""Of the runs, when the request that a task answers arrived."""


@dataclass
class Step:
    run: str
    path: tuple
    intent: bytes = b""
    """The hash of its latest, which names an attempt. Numbers begin again with a node around the step."""
    placed: dict = field(default_factory=dict)
    """By intent, the `executing` entry."""
    begun: set = field(default_factory=set)
    unstarted: set = field(default_factory=set)
    """The intents of the attempts that were reported so."""
    may_have_acted: bool = False
    """An attempt has ended in another way than before it began, or an operator has had a say."""
    arguments: object = None
    completed: bool = False
    child_completed: bool = False
    silent: bool = False
    """Its child on another mesh has gone unheard, and has not ended since."""
    fault: str | None = None
    """Of its last attempt, until an operator has seen to it."""
    awaits: object = None
    """Its `waiting` or `held` entry, while that stands."""

    def __str__(self):
        return f"{path_text(self.path)} of {self.run}"


class Referee:
    def __init__(self, mesh):
        self._mesh, self._world = mesh, mesh.world
        self._database, self._facts = mesh.database, mesh.world.author.facts
        self.journals = {}
        self.labels = {}
        """By run, its label and correlation key."""
        self.steps = {}
        """By the effect key that is the step's own."""
        self.by_intent = {}
        self.acknowledged = Counter()
        self.sent = []
        self.sent_to_workers = set()
        """The intents of the attempts that a worker process was asked to run."""
        self.snapshots = defaultdict(list)
        """By run, (seq, state) of each that was stored."""
        self._heads = {}
        self._writing, self._data_keys = {}, {}
        self.keyring = mesh.keyring()

    def commit(self, writer, writes):
        self._writing = {write.key: write for write in writes if isinstance(write, Put)}
        if sum(key.startswith("journal/") for key in self._writing) > 1:
            self._world.counts["shared transaction"] += 1
        for write in writes:
            if isinstance(write, Put):
                self._world.fingerprint.update(f"{self._world.loop.now} {write.key}".encode())
                if write.key.startswith("journal/"):
                    self._append(writer, write.key.split("/")[1], self._decrypted(write.key, write.value))
                elif write.key.startswith("snapshot/") and writer is not None:
                    self._snapshot(write.key.removeprefix("snapshot/"), write.value)
                elif write.key.startswith("trimmed/"):
                    self._world.counts["trim"] += 1
        for scenario in self._mesh.scenarios:
            scenario.commit(writer, writes)

    def has_ended(self, run):
        return run in self.journals and self.journals[run][-1].kind is Kind.SEAL

    def parent(self, run):
        return self.journals[run][0].detail.get("parent", {}).get("run")

    def key_of(self, run, path):
        return keys.effect_key(self.journals[run][0].detail.get("key_scope", run), path)

    def tops(self):
        """The detail of the start of each run that has no parent."""
        return {run: journal[0].detail for run, journal in self.journals.items() if not self.parent(run)}

    def _decrypted(self, key, data):
        run, items = key.split("/")[1], ChainMap(self._writing, self._database.items)
        if (stored := items[keys.data_key(run)]).value not in self._data_keys:
            summary = summaries.decode(items[keys.summary(run)].value)
            self._data_keys[stored.value], self.labels[run] = data_keys.opened(self.keyring, summary, stored)
        return self._data_keys[stored.value].decrypt(key, data)

    def _snapshot(self, run, data):
        if len(data) == 33:
            data, named = self._mesh.files.get(keys.snapshot_blob(run, data[0]), b""), data[1:]
            if digest(data) != named:  # A past coordinator's late write has replaced it, so no cell uses it.
                return
        with suppress(ValueError, Untrusted):  # The weather may have damaged its blob already.
            if snapshot := snapshots.opened(self._mesh.trust, run, self._decrypted(keys.snapshot(run), data)):
                self.snapshots[run].append((snapshot.head.seq, snapshot.state))
                self._world.counts["snapshot"] += 1

    def effect_began(self, process, context, arguments):
        fail, attempt = self._world.fail, INTENT.get()
        self._world.note(
            f"effect: {context.node} attempt {context.attempt} of {context.run} on {process.name}"
        )
        step = self.by_intent.get(attempt)
        if step is None or attempt not in step.placed:
            fail(f"promise 2: {context.node} of {context.run} began before its intent was durable")
            return
        is_rerun = "rerun" in self.journals[step.run][0].detail
        if not is_rerun and self.steps.get(context.effect_key) is not step:
            fail(f"promise 2: {step} has an effect key that is not its own")
        if step.completed:
            fail(f"promise 1: {step} began again after it was completed")
        if attempt in step.unstarted:
            fail(f"unstarted: {step} began after its attempt was reported as unstarted")
        if attempt in step.begun:
            fail(f"promise 1: attempt {context.attempt} of {step} began twice")
        if context.attempt > 1 and step.begun and arguments != step.arguments:
            fail(f"promise 2: {step} has one effect key and two sets of arguments")
        step.begun.add(attempt)
        step.arguments = arguments
        lease = step.placed[attempt].detail["lease"]
        if lease not in self._database.deadlines or self._database.holders[lease] is not process:
            fail(f"promise 3: {step} began on {process.name} without the lease that it was placed on")
        facts = self.facts_of(step.path)
        if not self._fits(process, facts, facts.told_secrets and step.path[-1][0] != "compensate"):
            fail(f"promise 4: {step} ran on {process.name}")
        if arguments.get("bait", BAIT) != BAIT:
            fail(f"promise 5: the data of {step} was evaluated")
        if arguments.get("asked") == GUARDED:
            approval = self.steps.get(self.key_of(step.run, (*step.path[:-1], ("approve", None))))
            if approval is None or not approval.completed:
                fail(f"approvals: {step} began without its votes")
            self._world.counts["approved call"] += 1

    def current_step(self):
        return self.by_intent.get(INTENT.get())

    def job_taken(self, job):
        if OWNERS.get().get(job.run) != job.fence:
            self._world.fail(f"promise 3: a peer took a job of {job.run} from a past coordinator")

    def owners(self):
        under, items = self._database.under(keys.OWNERS), self._database.items
        live = (key for key in under if int(items[key].value) in self._database.deadlines)
        return {key.removeprefix(keys.OWNERS): items[key].created for key in live}

    def facts_of(self, path):
        return next(self._facts[node] for node, _ in reversed(path) if node in self._facts)

    def _fits(self, process, facts, told_secrets=False):
        certificate = self._world.hosts[process.name].identity.certificate
        cleared = certificate.levels.index(certificate.clearance) >= certificate.levels.index(CLASSIFIED)
        needs_clearance = facts.classified or told_secrets
        return facts.region in (None, certificate.topology["region"]) and (cleared or not needs_clearance)

    def _append(self, writer, run, segment):
        fail, journal = self._world.fail, self.journals.setdefault(run, [])
        owner = self._database.items.get(keys.owner(run))
        if journal and (owner is None or self._database.holders[int(owner.value)] is not writer):
            fail(f"promise 3: {writer.name} appended to {run}, which it does not own")
        if journal and owner is not None and int(owner.value) not in self._database.deadlines:
            fail(f"promise 3: {writer.name} appended to {run} after its lease had ended")
        for data, _ in unpack(segment).entries:
            body = entries.decode(data)
            if (body.seq, body.prev) != (len(journal), self._heads.get(run, entries.NO_ENTRY)):
                fail(f"promise 3: the journal of {run} forks at entry {body.seq}")
            self._heads[run] = digest(data)
            journal.append(body)
            if self._world.verbose:
                what = f"{body.kind} {path_text(body.path)} {body.attempt} {body.outcome} {body.cell}"
                self._world.note(f"{writer.name}: {run} {body.seq} {what} {body.detail or ''}"[:220])
            if body.path:
                key = self.key_of(run, body.path)
                step = self.steps.get(key) or self.steps.setdefault(key, Step(run, body.path))
                if step.run != run:
                    fail(f"promise 2: {run} has the effect keys of {step.run}")
                self._follow(step, body)
            for scenario in self._mesh.scenarios:
                scenario.entry(body)
        if not self._fits(writer, self._facts[journal[0].detail["workflow"]]):
            fail(f"promise 4: {writer.name} coordinated {run}")

    def _follow(self, step, body):
        fail = self._world.fail
        self._follow_unstarted(step, body)
        self._follow_child(step, body)
        match body.kind:
            case Kind.INTENT if step.completed:
                fail(f"promise 1: {step} has an intent after it was completed")
            case Kind.INTENT if step.fault in ("lost", "uncertain", "crashed") and self._holds_on_crash(step):
                fail(f"promise 2: {step} was tried again without the operator that it asked for")
            case Kind.INTENT:
                step.intent = self._heads[body.run]
                self.by_intent[step.intent] = step
            case Kind.EXECUTING if body.cell is not None:
                step.placed[step.intent] = body
            case Kind.COMPLETED:
                step.completed, step.awaits = True, None
                if step.placed and step.intent not in step.begun:
                    fail(f"promise 6: {step} is completed by an attempt that never began")
            case Kind.FAILED:
                step.fault, step.awaits = body.detail["fault"], None
            case Kind.OPERATOR:
                step.fault = step.awaits = None
            case Kind.CHILD_ENDED:
                step.silent = False
            case Kind.SKIPPED:
                step.awaits = None
            case Kind.WAITING | Kind.HELD:
                step.awaits, step.silent = body, step.silent or body.outcome == "silent"
                self._mesh.people.see(step, body)

    def _follow_child(self, step, body):
        if body.kind is Kind.CHILD_ENDED:
            step.child_completed = body.outcome == "completed"
        elif step.child_completed and body.kind is Kind.CHILD:
            self._world.fail(f"promise 1: {step} has a second child after its first completed")
        elif step.child_completed and (body.kind, body.outcome) == (Kind.FAILED, "timeout"):
            self._world.fail(f"promise 1: {step} timed out although its child completed")

    def _follow_unstarted(self, step, body):
        """Such an attempt had no effect. Its step is placed again, and has nothing to hold or to undo."""
        fail, fault = self._world.fail, body.kind is Kind.FAILED and body.detail["fault"]
        if fault == "crashed" and step.intent not in self.sent_to_workers:
            fail(f"unstarted: {step} is reported as crashed, and no worker had it")
        elif fault == "unstarted" and body.cell is not None:  # A step around it may pass the fault on.
            self._world.counts["unstarted step"] += 1
            step.unstarted.add(step.intent)
            if step.intent in step.begun:
                fail(f"unstarted: {step} is reported as unstarted, and it began")
        elif body.kind is Kind.HELD and step.intent in step.unstarted and len(step.placed) < MAX_LOSSES:
            fail(f"unstarted: {step} is held instead of being placed again")
        elif body.kind is Kind.INTENT and step.path[-1][0] == "compensate":
            undone = self.steps.get(self.key_of(step.run, step.path[:-1]))
            if undone and undone.unstarted and not undone.may_have_acted:
                fail(f"unstarted: {undone} is compensated, and it never began")
        if body.kind in (Kind.COMPLETED, Kind.OPERATOR) or fault not in (False, "unstarted", "stopped"):
            step.may_have_acted = True

    def _holds_on_crash(self, step):
        return step.path[-1][0] != "compensate" and self.facts_of(step.path).holds_on_crash
