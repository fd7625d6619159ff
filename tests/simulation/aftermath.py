"""What must be so once the faults have stopped and every run has ended."""

import traceback
from collections import Counter

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.runs import admission_queues, attributes, inboxes, keys, summaries
from cellmesh.coordinator.runs.loading import load
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import scan
from tests.simulation.documents import TOO_HIGH
from tests.simulation.migrations import check_identity
from tests.support.journals import write_bundle
from tests.support.saved_states import check_saved_states

FINALLY = (("finally", None),)
PASSING = (keys.LIVE, keys.OWNERS, keys.MAIL, keys.DUE, "waiter/", "claim/", "parcel/", "told/", "snapshot/")
PASSING += (admission_queues.WAITING, admission_queues.SLOTS, admission_queues.CHANGED, "shelf/")
PASSING += ("link/", "linked/", "notice/")
CLEARED_BY = {"archive": (keys.SEALED, "journal/", "trimmed/"), "ledger": (keys.LEAVES,)}


def at_stake(mesh):
    """Something in the store that is not yet settled for good, if any is left."""
    for run, journal in mesh.referee.journals.items():
        if journal[-1].kind is not Kind.SEAL:
            return f"the run {run} has not ended"
    cleared = (each for name, some in CLEARED_BY.items() if name in mesh.world.features for each in some)
    for prefix in (*PASSING, *cleared):
        if left := mesh.database.under(prefix):
            return f"the store still holds {left[0]}"
    return None


def unfinished(mesh):
    """Something that a healed mesh must get rid of by itself, if any is left."""
    if left := at_stake(mesh):
        return left
    for name, host in mesh.hosts.items():
        if host.cell is None or (session := host.cell.session) is None:
            return f"{name} has not joined"
        if session.worker.attempts or session.worker.busy or session.coordinator.owned_runs:
            return f"{name} still keeps an attempt or a run"
        dispatcher = session.dispatcher
        if any(dispatcher.reserved.values()) or any(
            each.given for each in dispatcher.worker_handles.values()
        ):
            return f"{name} still counts a slot as taken"
        if dispatcher.peer_demands or any(each.held.counts for each in dispatcher.worker_handles.values()):
            return f"{name} still counts a run's share of slots"
    return next(filter(None, (scenario.unfinished() for scenario in mesh.scenarios)), None)


async def check(mesh):
    check_answers(mesh)
    await check_messages(mesh)
    check_compensation(mesh)
    check_finally(mesh)
    if "ledger" in mesh.world.features:
        await sequencer.checkpoint(mesh.storage, None)
    for run in mesh.referee.tops():
        mesh.bundles[run] = await mesh.people.client.export(run, wait="ledger" in mesh.world.features)
        audit(mesh, mesh.bundles[run])
        await check_attributes(mesh, run)


def check_answers(mesh):
    """What was acknowledged counts, and nothing counts twice."""
    referee, fail = mesh.referee, mesh.world.fail
    bodies = [body for journal in referee.journals.values() for body in journal]
    keyed = [
        run
        for run, start in referee.tops().items()
        if (referee.labels[run].label or "").startswith("start-") and "rerun" not in start
    ]
    if sorted(keyed) != sorted(mesh.people.started):
        fail(f"the starts gave {mesh.people.started}, and the runs are {keyed}")
    if lost := referee.acknowledged - Counter((body.run, body.path, body.kind) for body in bodies):
        fail(f"acknowledged and not journalled: {list(lost)}")


async def check_messages(mesh):
    """Each is in one journal or in its inbox, and no step took one from above its level."""
    storage, taken = mesh.storage, Counter()
    for run, journal in mesh.referee.journals.items():
        if any(body.kind is Kind.MESSAGE for body in journal):
            entries = [entry async for entry in mesh.people.client.journal(run)]
            taken.update((each.detail or {}).get("id") for each in entries if each.kind is Kind.MESSAGE)
    waiting = Counter(
        [(await inboxes.read(storage, item)).id async for item in scan(storage.store, keys.INBOXES)]
    )
    for name in {*mesh.referee.sent, *taken} - {None}:
        if (found := taken[name] + waiting[name]) != 1:
            mesh.world.fail(f"the message {name} is in {found} places")
        if taken[name] and name.endswith(TOO_HIGH):
            mesh.world.fail(f"a lower step took the message {name}")


async def check_attributes(mesh, run):
    """They are those of the run's last state, and it is in their indexes and in no stale one."""
    storage = mesh.storage
    if mesh.world.author.facts[mesh.referee.journals[run][0].detail["workflow"]].has_attributes:
        state, shown = (await load(storage, run, None)).run, (await mesh.people.client.get(run)).attributes
        if shown != attributes.computed(state.workflow, state.data()).values:
            mesh.world.fail(f"the run {run} ended with the stale attributes {shown}")
    summary, _ = await summaries.read(storage.store, run)
    made = {write.key for write in summaries.writes(None, summary) if write.key.startswith(summaries.INDEXES)}
    found = {item.key async for item in scan(storage.store, summaries.INDEXES)}
    if made != {key for key in found if key.endswith(summaries.backwards(run))}:
        mesh.world.fail(f"the indexes of the run {run} are not those of its summary")
    if summary.unplaced or summary.ending or mesh.database.under(summaries.UNPLACED + run):
        mesh.world.fail(f"the run {run} has ended, and is still marked as unplaced or ending")


def check_compensation(mesh):
    """Each completed step of a run that came to nothing is undone, by that run or one above it."""
    referee = mesh.referee
    tried = {(step.run, step.path[:-1]) for step in referee.steps.values()}
    for step in referee.steps.values():
        facts = mesh.world.author.facts.get(step.path[-1][0])
        if facts is None or not (step.completed and facts.compensated):
            continue
        if "rerun" in referee.journals[step.run][0].detail and not _has_acted(referee, step):
            continue  # A rerun does not undo what it has reused.
        run = step.run
        while (journal := referee.journals[run])[-1].outcome == "completed" and "parent" in journal[0].detail:
            run = journal[0].detail["parent"]["run"]
        undone = any(its == run and path[-len(step.path) :] == step.path for its, path in tried)
        if journal[-1].outcome != "completed" and not undone:
            mesh.world.fail(f"{step} was not compensated")


def _has_acted(referee, step):
    """By itself, or by one of its turns or calls."""
    outer, name = step.path[:-1], step.path[-1][0]
    begun = (each.path for each in referee.steps.values() if each.run == step.run and each.begun)
    return any(path[: len(outer)] == outer and name in dict(path[len(outer) :]) for path in begun)


def check_finally(mesh):
    """It begins once, when all else has ended."""
    for run, journal in mesh.referee.journals.items():
        if mesh.world.author.facts[journal[0].detail["workflow"]].has_finally:
            steps = [body for body in journal if body.path]
            begun = [at for at, body in enumerate(steps) if (body.kind, body.path) == (Kind.INTENT, FINALLY)]
            if len(begun) != 1 or any(body.path[:1] != FINALLY for body in steps[begun[0] :]):
                mesh.world.fail(
                    f"the finally of {run} began {len(begun)} times, or before the rest had ended"
                )


def audit(mesh, bundle):
    """The honest bundle passes, with those of its children on other meshes."""
    world, on = mesh.world, mesh.world.features
    others = [each for each in world.meshes if each is not mesh]
    further = [each for other in others for each in other.bundles.values()]
    report = verify(bundle, mesh.trust, bundles=further, roots=[other.trust for other in others])
    if report.verdict is not Verdict.COMPLETE or ("ledger" in on and not report.anchored):
        world.fail(
            f"promise 6: an honest run is {report.verdict}, anchored: {report.anchored}, {report.problem}"
        )
    if any(each.mesh is not None and not each.followed for each in report.remotes):
        world.fail("remotes: a child that has ended has no bundle")
    if not mesh.referee.snapshots and on.isdisjoint(("migrations", "tampering")):
        return
    journals = read_bundle(bundle)
    for journal in (each for each in journals if each.run in mesh.referee.snapshots):
        try:
            check_saved_states(mesh.storage, journal, mesh.referee.snapshots[journal.run], 7)
        except Exception as error:
            world.fail(f"snapshots: {error!r:.300}")
    if "migrations" in on:
        try:
            check_identity(mesh.storage, journals[0], world.author, world.random)
        except Exception as error:
            world.fail(f"a migration to the same graph: {error!r:.300}\n{traceback.format_exc()}")
    if "tampering" in on:
        tamper(mesh, journals)


def tamper(mesh, journals):
    """A bundle with an entry changed, dropped, moved or repeated does not pass."""
    signed, random = journals[0].entries, mesh.world.random
    mesh.world.counts["tampered bundle"] += 1
    at = random.randrange(len(signed) - 1)
    (body, signature), following = signed[at : at + 2]
    bit = random.randrange(len(body) * 8)
    changed = (int.from_bytes(body) ^ 1 << bit).to_bytes(len(body))
    signed[at : at + 2] = random.choice(
        (
            [(changed, signature), following],
            [following],
            [following, (body, signature)],
            [(body, signature), (body, signature), following],
        )
    )
    if verify(write_bundle(journals), mesh.trust).verdict not in (Verdict.INVALID, Verdict.UNTRUSTED_KEY):
        mesh.world.fail(f"promise 6: tampering with entry {at} of {journals[0].run} went unnoticed")
