"""What a serving cell does with requests that it should not believe. The test plays the coordinator."""

import os
from dataclasses import dataclass

import aiohttp
import msgspec
import pytest
from msgspec.structs import replace

from cellmesh.cell.home.folder import Home
from cellmesh.cell.peers.messages import PATH, Envelope, Order, Reply, Request, seal, unseal
from cellmesh.cell.runtime.membership import Membership
from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import clock, keys
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.journal.certificates import Identity, Purpose
from cellmesh.journal.proofs import check_proof, decode_record
from cellmesh.journal.store.contract import Delete, Put
from cellmesh.placement.ladder import Requirements
from tests.support.cells import Cells

RUN = "0" * 26


@dataclass
class Sender:
    cells: Cells
    identity: Identity
    lease: int
    receiver: Member
    membership: Membership
    fence: int = 0

    async def own(self):
        store = self.cells.storage.store
        await store.commit([Delete(keys.owner(RUN))])
        self.fence = await store.commit([Put(keys.owner(RUN), str(self.lease).encode())])

    def job(self, **changes):
        effect, need = Effect(EffectKind.SKILL, "work"), Requirements("skill:work")
        job = Job(
            RUN, self.fence, os.urandom(32), (("one", None),), 1, effect, b"{}", need, "default", "flow"
        )
        return replace(job, **changes)

    def request(self, *jobs, **changes):
        orders = tuple(map(Order, jobs))
        return replace(
            Request(sender=self.lease, receiver=self.receiver.lease, orders=orders, seen=0), **changes
        )

    def sealed(self, request, time, identity=None):
        return seal(identity or self.identity, self.receiver.certificate, request, time)

    async def post(self, data):
        async with (
            aiohttp.ClientSession() as http,
            http.post(self.receiver.url + PATH, data=data) as response,
        ):
            return response.status, await response.read()

    async def ask(self, request):
        status, body = await self.post(self.sealed(request, clock.now()))
        assert status == 200, body
        return unseal(self.cells.storage.trust, self.identity, body, Reply)[1]

    async def receipt(self, job):
        while not (
            found := [r for r in (await self.ask(self.request(job))).receipts if r.intent == job.intent]
        ):
            pass
        return decode_record(found[0].record)


@pytest.fixture
async def sender(cells):
    await cells.add("b", "--topology", "zone=b", "--clearance", "internal")
    identity = cells.home.cell_identity("a")
    member = Member(name="a", certificate=identity.certificate_bytes)
    membership = await Membership.join(cells.storage.store, member, 120)
    sender = Sender(cells, identity, membership.member.lease, (await cells.members())["b"], membership)
    await sender.own()
    yield sender
    await membership.leave()


async def test_a_job_runs_once_however_often_it_arrives_and_not_again_after_its_release(sender, cells):
    job = sender.job()
    first, again = await sender.receipt(job), await sender.receipt(job)
    assert first.payload == again.payload == b'"b"'
    assert check_proof(cells.storage.trust, RUN, job.intent, first).name == "b"

    await sender.ask(sender.request(releases=(job.intent,), seen=None))
    await sender.ask(sender.request(job, seen=None))
    await sender.receipt(sender.job(attempt=2))
    assert [effect["attempt"] for effect in cells.effects()] == [1, 2]


async def test_forged_stale_and_misdirected_requests_are_refused(sender, cells, tmp_path):
    now, request = clock.now(), sender.request(sender.job())
    honest = msgspec.msgpack.decode(sender.sealed(request, now), type=Envelope)
    other_body = msgspec.msgpack.encode(sender.request(sender.job()))
    cells.home.enroll(Purpose.PERSON, "a")
    stranger = Home(tmp_path / "other").create().cell_identity("a")
    cases = [
        ("damaged", b"\xc1 not a message"),
        ("not signed by the key", msgspec.msgpack.encode(replace(honest, body=other_body))),
        ("not signed by the key", msgspec.msgpack.encode(replace(honest, time=now + 1))),
        ("not issued by the root", sender.sealed(request, now, stranger)),
        ("not a cell", sender.sealed(request, now, cells.home.person_identity("a"))),
        ("clocks", sender.sealed(request, now - 600_000)),
        ("clocks", sender.sealed(request, now + 600_000)),
        ("for another cell", sender.sealed(replace(request, receiver=1), now)),
        ("lease has ended", sender.sealed(replace(request, sender=1), now)),
        ("lease of another cell", sender.sealed(request, now, cells.home.cell_identity("c"))),
    ]
    for reason, data in cases:
        status, body = await sender.post(data)
        assert (status, reason in body.decode()) == (403, True), body

    await sender.receipt(sender.job(attempt=2))
    assert [effect["attempt"] for effect in cells.effects()] == [2]


async def test_a_job_is_not_taken_from_an_owner_whose_lease_has_ended(sender, cells):
    await sender.receipt(sender.job())
    await sender.membership.leave()
    # Made anew, since the peer's sweep may have deleted the old owner key.
    await sender.own()
    late = sender.job(attempt=2)
    status, body = await sender.post(sender.sealed(sender.request(late), clock.now()))

    assert status == 403 or unseal(cells.storage.trust, sender.identity, body, Reply)[1].deferred == (
        late.intent,
    )
    assert [effect["attempt"] for effect in cells.effects()] == [1]


async def test_a_job_is_not_taken_from_a_cell_that_does_not_own_the_run_under_that_fence(sender, cells):
    stale = sender.job()
    await sender.own()
    assert (await sender.ask(sender.request(stale))).deferred == (stale.intent,)

    fence = await cells.storage.store.commit([Put(keys.owner("1" * 26), b"12345")])
    anothers = sender.job(run="1" * 26, fence=fence)
    assert (await sender.ask(sender.request(anothers))).deferred == (anothers.intent,)
    await sender.receipt(sender.job(attempt=2))
    assert [effect["attempt"] for effect in cells.effects()] == [2]


async def test_a_cell_refuses_work_that_it_is_not_cleared_placed_or_equipped_for(sender, cells):
    jobs = {
        "clearance": sender.job(need=Requirements("skill:work", clearance="secret")),
        "topology": sender.job(need=Requirements("skill:work", (("zone", ("c",)),))),
        "offer": sender.job(effect=Effect(EffectKind.SKILL, "other")),
    }
    reply = await sender.ask(sender.request(*jobs.values()))
    assert reply.unfit == tuple((job.intent, rung) for rung, job in jobs.items())
    assert cells.effects() == []


async def test_a_cell_that_claims_more_than_its_certificate_gets_no_such_work(sender, cells):
    store = cells.storage.store
    secret = cells.home.cell_identity("vault", clearance="secret").certificate_bytes
    claims = [
        {"name": "boaster", "certificate": cells.home.cell_identity("boaster").certificate_bytes},
        {"name": "borrower", "certificate": secret},
    ]
    for claim in claims:
        lease = (await store.grant(120)).id
        record = claim | {"lease": lease, "url": sender.receiver.url, "offers": ["skill:work"], "slots": 9}
        await store.commit(
            [Put(members.key(lease), msgspec.json.encode(record | {"clearance": "secret"}), lease)]
        )
    await cells.add("coordinator", "--clearance", "secret", skills=None)
    run = await cells.start("nodes: {one: {type: skill, skill: work, placement: {clearance: secret}}}")

    await (await cells.coordinator(run)).says("0 of 3 cells fit: 1 without the skill 'work', 2 clearance")
    assert await cells.nodes(run, "executing") == []


async def test_a_receipt_that_nobody_releases_is_swept_once_its_run_is_gone(sender, cells):
    await sender.receipt(sender.job())
    cell = cells.processes[0]
    cell.terminate()
    assert await cell.exit_status() == 0
    assert "given up" not in cell.log


async def test_a_job_whose_timeout_passes_while_it_queues_never_begins(sender, cells):
    await cells.add("narrow", "--slots", "1")
    sender.receiver = (await cells.members())["narrow"]
    ahead = sender.job(arguments=b'{"gate": "ahead"}')
    skew = -30_000  # Only the sender's own clock says how long is left.
    sent = clock.now() + skew
    late, timely = sender.job(attempt=2, deadline=sent + 1), sender.job(attempt=3, deadline=sent + 25_000)
    status, _ = await sender.post(sender.sealed(sender.request(ahead, late, timely, seen=None), sent))
    assert status == 200
    cells.open_gate("ahead")

    await cells.effect("ended", attempt=3)
    assert [effect["attempt"] for effect in cells.effects()] == [1, 3]
