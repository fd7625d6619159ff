"""What must be so once the faults have stopped and every run has ended."""

from collections import Counter

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.runs import attributes, inboxes, keys, summaries
from cellmesh.coordinator.runs.loading import load
from cellmesh.journal.bundles import read_bundle, write_bundle
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import scan
from tests.simulation.documents import TOO_HIGH
from tests.simulation.migrations import check_identity
from tests.support.saved_states import check_saved_states

FINALLY = (("finally", None),)
PASSING = (keys.LIVE, keys.OWNERS, keys.MAIL, keys.DUE, keys.SEALED, keys.LEAVES)
PASSING += ("journal/", "waiter/", "claim/", "parcel/", "told/", "snapshot/", "trimmed/")


def at_stake(world):
    """Something in the store that is not yet settled for good, if any is left."""
    for run, journal in world.referee.journals.items():
        if journal[-1].kind is not Kind.SEAL:
            return f"the run {run} has not ended"
    for prefix in PASSING:
        if left := world.database.under(prefix):
            return f"the store still holds {left[0]}"
    return None


def unfinished(world):
    """Something that a healed mesh must get rid of by itself, if any is left."""
    if left := at_stake(world):
        return left
    for name, host in world.hosts.items():
        if host.cell is None or (session := host.cell.session) is None:
            return f"{name} has not joined"
        if session.worker.attempts or session.worker.busy or session.coordinator.owned_runs:
            return f"{name} still keeps an attempt or a run"
        if any(session.dispatcher.reserved.values()) or any(
            h.given for h in session.dispatcher.worker_handles.values()
        ):
            return f"{name} still counts a slot as taken"
    return None


def check_answers(world, started):
    """What was acknowledged counts, and nothing counts twice."""
    referee = world.referee
    bodies = [body for journal in referee.journals.values() for body in journal]
    tops = [body.run for body in bodies if body.kind is Kind.START and "parent" not in body.detail]
    if sorted(tops) != sorted(started):
        world.fail(f"the starts gave {started}, and the runs are {tops}")
    if lost := referee.acknowledged - Counter((body.run, body.path, body.kind) for body in bodies):
        world.fail(f"acknowledged and not journalled: {list(lost)}")


async def check_messages(world):
    """Each is in one journal or in its inbox, and no step took one from above its level."""
    storage, taken = world.storage(world.clients), Counter()
    for run, journal in world.referee.journals.items():
        if any(body.kind is Kind.MESSAGE for body in journal):
            entries = [entry async for entry in world.people.client.journal(run)]
            taken.update((each.detail or {}).get("id") for each in entries if each.kind is Kind.MESSAGE)
    waiting = Counter(
        [(await inboxes.read(storage, item)).id async for item in scan(storage.store, keys.INBOXES)]
    )
    for name in {*world.referee.sent, *taken} - {None}:
        if (found := taken[name] + waiting[name]) != 1:
            world.fail(f"the message {name} is in {found} places")
        if taken[name] and name.endswith(TOO_HIGH):
            world.fail(f"a lower step took the message {name}")


async def check_attributes(world, run):
    """They are those of the run's last state, and it is in their indexes and in no stale one."""
    storage = world.storage(world.clients)
    state = (await load(storage, run.id, None)).run
    if run.attributes != attributes.computed(state.workflow, state.data()).values:
        world.fail(f"the run {run.id} ended with the stale attributes {run.attributes}")
    summary, _ = await summaries.read(storage.store, run.id)
    made = {write.key for write in summaries.writes(None, summary) if write.key.startswith(summaries.INDEXES)}
    if made != {
        key for key in world.database.under(summaries.INDEXES) if key.endswith(summaries.backwards(run.id))
    }:
        world.fail(f"the indexes of the run {run.id} are not those of its summary")
    if summary.unplaced or summary.ending or world.database.under(summaries.UNPLACED + run.id):
        world.fail(f"the run {run.id} has ended, and is still marked as unplaced or ending")


def check_compensation(world):
    """Each completed step of a run that came to nothing is undone, by that run or one above it."""
    referee = world.referee
    tried = {(step.run, step.path[:-1]) for step in referee.steps.values()}
    for step in referee.steps.values():
        facts = world.author.facts.get(step.path[-1][0])
        if facts is None or not (step.completed and facts.compensated):
            continue
        run = step.run
        while (journal := referee.journals[run])[-1].outcome == "completed" and "parent" in journal[0].detail:
            run = journal[0].detail["parent"]["run"]
        undone = any(its == run and path[-len(step.path) :] == step.path for its, path in tried)
        if journal[-1].outcome != "completed" and not undone:
            world.fail(f"{step} was not compensated")


def check_finally(world):
    """It begins once, when all else has ended."""
    for run, journal in world.referee.journals.items():
        if world.author.facts[journal[0].detail["workflow"]].has_finally:
            steps = [body for body in journal if body.path]
            begun = [at for at, body in enumerate(steps) if (body.kind, body.path) == (Kind.INTENT, FINALLY)]
            if len(begun) != 1 or any(body.path[:1] != FINALLY for body in steps[begun[0] :]):
                world.fail(f"the finally of {run} began {len(begun)} times, or before the rest had ended")


def audit(world, bundle):
    """The honest bundle passes, and one with an entry changed, dropped, moved or repeated does not."""
    report = verify(bundle, world.trust)
    if report.verdict is not Verdict.COMPLETE or not report.anchored:
        world.fail(
            f"promise 6: an honest run is {report.verdict}, anchored: {report.anchored}, {report.problem}"
        )
    journals = read_bundle(bundle)
    for journal in journals:
        try:
            check_saved_states(world.storage(world.clients), journal, world.referee.snapshots[journal.run], 7)
        except Exception as error:
            world.fail(f"snapshots: {error!r:.300}")
    try:
        check_identity(world.storage(world.clients), journals[0], world.author, world.random)
    except Exception as error:
        world.fail(f"a migration to the same graph: {error!r:.300}")
    signed, random = journals[0].entries, world.random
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
    if verify(write_bundle(journals), world.trust).verdict not in (Verdict.INVALID, Verdict.UNTRUSTED_KEY):
        world.fail(f"promise 6: tampering with entry {at} of {journals[0].run} went unnoticed")
