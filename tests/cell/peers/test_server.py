"""A peer's request for a job that this cell has begun and forgotten."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from cellmesh.cell.home.folder import Home
from cellmesh.cell.peers.messages import Order, Refused, Reply, Request, seal, unseal
from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.recording.recorder import Recorder
from cellmesh.cell.sharing.limiter import Limits
from cellmesh.cell.worker import members
from cellmesh.cell.worker.dispatcher import Dispatcher
from cellmesh.cell.worker.handles import LocalHandle
from cellmesh.cell.worker.members import Member
from cellmesh.cell.worker.worker import Worker
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.placement.ladder import Candidate, Requirements

SENDER, RECEIVER, OLD_FENCE, NEW_FENCE = 1, 2, 10, 11


def job_under(fence):
    effect, need = Effect(EffectKind.SKILL, "work"), Requirements("skill:work")
    return Job("0" * 26, fence, bytes(32), (("one", None),), 1, effect, b"{}", need, "default", "flow")


class SlowStore:
    """It reads the sender as the owner, and answers when the test lets it."""

    def __init__(self, member):
        self._member, self.asked, self.answers = member, asyncio.Event(), asyncio.Event()

    async def get(self, key):
        if key == members.key(SENDER):
            return SimpleNamespace(value=msgspec.json.encode(self._member))
        self.asked.set()
        await self.answers.wait()
        return SimpleNamespace(value=str(SENDER).encode(), created=OLD_FENCE)


@pytest.fixture
async def cell(tmp_path):
    home, effects = Home(tmp_path).create(), []
    sender, trust = home.cell_identity("a"), home.trust()
    store = SlowStore(Member(name="a", certificate=sender.certificate_bytes))

    async def perform(effect, arguments, context):
        effects.append(context.attempt)

    recorder = Recorder(SimpleNamespace(trust=trust), "b", RECEIVER, 1, tmp_path, {}, echo=False)
    worker = Worker("b", 1, {EffectKind.SKILL: SimpleNamespace(perform=perform)}, {}, lambda: True, recorder)
    session = SimpleNamespace(identity=home.cell_identity("b"), lease=RECEIVER, holds=lambda: True)
    candidate = Candidate("b", frozenset({"skill:work"}))
    own = LocalHandle(Member(name="b", certificate=b"", lease=RECEIVER), candidate, worker)
    dispatcher = Dispatcher(own, trust.levels, Limits(None, RECEIVER))
    peer_server = PeerServer(
        SimpleNamespace(store=store, trust=trust), session, candidate, worker, dispatcher
    )

    async def ask(job):
        request = Request(sender=SENDER, receiver=RECEIVER, orders=(Order(job),), seen=None)
        message = seal(sender, session.identity.certificate_bytes, request, clock.now())
        return unseal(trust, sender, await peer_server.answer(message), Reply)[1]

    async def perform_own(job):
        reported = asyncio.Event()
        attempt = worker.start(job, lambda _: reported.set(), False)
        await reported.wait()
        return attempt

    return SimpleNamespace(store=store, worker=worker, effects=effects, ask=ask, perform=perform_own)


async def test_a_job_does_not_begin_again_if_this_cell_took_over_and_ended_it_meanwhile(cell):
    answer = asyncio.create_task(cell.ask(stale := job_under(OLD_FENCE)))
    await cell.store.asked.wait()
    (await cell.perform(job_under(NEW_FENCE))).release()
    cell.store.answers.set()

    assert (await answer).deferred == (stale.intent,)
    assert (cell.effects, cell.worker.attempts) == ([1], {})


async def test_a_job_does_not_begin_again_on_a_cell_that_gave_it_up_and_still_has_its_lease(cell):
    await cell.perform(job := job_under(OLD_FENCE))
    cell.worker.abandon_all()
    cell.store.answers.set()

    with pytest.raises(Refused, match="giving it up"):
        await cell.ask(job)
    assert (cell.effects, cell.worker.attempts) == ([1], {})
