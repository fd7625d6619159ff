"""What a seed replaces in the product, besides the store and the network. All else is the product's own."""

import random
from functools import cache, partial
from hashlib import sha256, sha512
from types import SimpleNamespace

from nacl.bindings import crypto_scalarmult_base
from nacl.exceptions import BadSignatureError, CryptoError

from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.worker import members
from cellmesh.cell.worker.worker import Attempt, Worker
from cellmesh.dsl.expr import zones
from cellmesh.dsl.load import restore
from cellmesh.journal import encoding
from cellmesh.journal.encoding import SIGNATURE_SIZE
from cellmesh.journal.keys import KEY_SIZE
from cellmesh.journal.signatures import MAX_GROUP
from tests.simulation.effects import scripted_providers
from tests.simulation.loop import PROCESS, Event, Thread, sleep
from tests.simulation.referee import INTENT, OWNERS
from tests.simulation.workers import SimulatedProcess

_LAWS = [zones.installed(name) for name in ("UTC", "Asia/Tokyo", "America/Lima")]


def replacements(world):
    """By the name of what each replaces."""
    return _machine(world) | _settings(world) | _ciphers() | _remembered(world) | _watched()


def _machine(world):
    loop, turns = world.loop, {}
    return {
        "time.monotonic": loop.time,
        "time.time_ns": loop.wall_ns,
        "time.sleep": sleep,
        "os.urandom": random.Random(f"entropy {world.seed}").randbytes,
        "os.cpu_count": lambda: 2,
        "cellmesh.cell.runtime.membership.threading": SimpleNamespace(Thread=Thread, Event=Event),
        # A release of tzdata changes the law every second.
        "cellmesh.dsl.expr.zones.installed_release": lambda: f"{int(loop.time()):012}",
        "cellmesh.dsl.expr.zones.installed": lambda name: _LAWS[int(loop.time()) % len(_LAWS)],
        "cellmesh.cell.runtime.lease_session.Direct": lambda config: world.network,
        "cellmesh.cell.worker.pool.WorkerProcess": partial(SimulatedProcess, world, []),
        # The cells share a loop, and one that is killed would keep its lock from the others.
        "cellmesh.coordinator.runs.batches._turns": SimpleNamespace(
            setdefault=lambda _, lock: turns.setdefault(PROCESS.get(), lock)
        ),
        "cellmesh.cell.runtime.cell.providers": partial(scripted_providers, world),
        "cellmesh.cell.recording.recorder.Recorder._folders": lambda recorder: [],  # No step has files.
    }


def _settings(world):
    choice, chosen = world.random.choice, {}
    chosen["cellmesh.coordinator.core.iterations.MAX_BURST"] = choice((600, 2**20))
    if "snapshots" in world.features:
        chosen |= {
            "cellmesh.coordinator.driver.snapshotter.EVERY": choice((-10, -10, 4)),
            "cellmesh.coordinator.driver.snapshotter.GRACE_SECONDS": 0 if world.seed % 5 else 0.3,
            "cellmesh.coordinator.driver.snapshotter.WHEN_PARKING": 1,
            "cellmesh.coordinator.driver.snapshotter.SPILL_SIZE": choice((0, 32 * 1024, 32 * 1024)),
            "cellmesh.coordinator.runs.segments.TRIM_ENTRIES": choice((1, 8, 512)),
            "cellmesh.coordinator.runs.segments.PACK_SEGMENTS": choice((2, 90)),
        }
    if "upkeep" in world.features:
        chosen |= {
            "cellmesh.cell.runtime.upkeep.IDLE_SECONDS": choice((0.0, 0.5)),
            "cellmesh.cell.runtime.upkeep.OVERDUE_SECONDS": 0.5,
            "cellmesh.cell.runtime.upkeep.OPEN_RUNS": 1,
            "cellmesh.cell.runtime.upkeep.CLOSING_RUNS": 1,
            "cellmesh.coordinator.lifecycle.portions.COLD_PER_RUN": 1,
        }
    if "groups" in world.features:
        chosen["cellmesh.coordinator.driver.group_commit.GroupCommit.add"] = _patient(choice((0.1, 0.5)))
    if "slow" not in world.features:  # Less polling, and less waiting while cells poll.
        chosen |= {
            "cellmesh.cell.runtime.membership.RETRY_SECONDS": 0.4,
            "cellmesh.cell.runtime.membership.RENEWALS_PER_LEASE": 2,
            "cellmesh.cell.peers.server.SWEEP_SECONDS": choice((2.0, 10.0)),
            "cellmesh.coordinator.runs.marks.CHECK_SECONDS": 10.0,
            "cellmesh.coordinator.runs.marks.SAVE_SECONDS": 4.0,
        }
    return chosen


def _patient(seconds):
    def add(group, commit):
        if not 0 < len(group._forming) < MAX_GROUP:
            forming = group._forming = []
            group.lockstep.loop.call_later(seconds, group.lockstep.run, lambda: group._take(forming))
        group._forming.append(commit)

    return add


def _ciphers():
    """Hashes in place of public-key arithmetic. Another key or a changed bit still fails."""
    public_of = cache(crypto_scalarmult_base)

    def sign(message, secret):
        return sha512(secret[KEY_SIZE:] + message).digest()

    def check(signed, public):
        if sha512(public + signed[SIGNATURE_SIZE:]).digest() != signed[:SIGNATURE_SIZE]:
            raise BadSignatureError

    def seal(message, public):
        return public + sha256(message).digest()[:16] + message

    def unseal(sealed, public, private):
        if seal(message := sealed[KEY_SIZE + 16 :], public_of(private)) != sealed:
            raise CryptoError
        return message

    return {
        "cellmesh.journal.sodium.sign": sign,
        "cellmesh.journal.keys.crypto_sign_open": check,
        "cellmesh.journal.encryption.crypto_box_seal": seal,
        "cellmesh.journal.encryption.crypto_box_seal_open": unseal,
        "nacl.bindings.crypto_box_seal": seal,
        "nacl.bindings.crypto_box_seal_open": unseal,
        "nacl.bindings.crypto_scalarmult_base": public_of,
    }


def _remembered(world):
    """Pure work that a seed would repeat at every load of a journal is done once."""
    loaded, believed, beliefs = world.author.loaded, members.believed, {}

    def restored(digest, sources, types, format):
        known = loaded.get(digest)
        if known is None or any(each.digest not in sources for each in known.family().values()):
            return restore(digest, sources, types, format)
        return known

    def believed_once(items, trust):
        """No certificate expires or is revoked here."""
        items = list(items)
        if (key := tuple(item.value for item in items)) not in beliefs:
            beliefs[key] = believed(items, trust)
        return dict(beliefs[key])

    return {
        "cellmesh.cell.worker.members.believed": believed_once,
        "cellmesh.journal.encoding.decode": cache(encoding.decode),
        "cellmesh.coordinator.plans.restore": restored,
    }


def _watched():
    """They change nothing, and tell the referee what it could not see from outside."""
    answer, start, facts = PeerServer.answer, Worker.start, Attempt.facts

    def watched_facts(attempt):
        INTENT.set(attempt.job.intent)
        return facts(attempt)

    async def watched_answer(peer_server, message):
        OWNERS.set(PROCESS.get().mesh.referee.owners())
        return await answer(peer_server, message)

    def watched_start(worker, job, report, stopping, holder=None, *more):
        if holder is not None:
            PROCESS.get().mesh.referee.job_taken(job)
        return start(worker, job, report, stopping, holder, *more)

    return {
        "cellmesh.cell.peers.server.PeerServer.answer": watched_answer,
        "cellmesh.cell.worker.worker.Worker.start": watched_start,
        "cellmesh.cell.worker.worker.Attempt.facts": watched_facts,
    }
