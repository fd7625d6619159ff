"""A second mesh runs children for the first. Calls and notices cross the same network as peers' requests."""

from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import msgspec

from cellmesh.cell.client.errors import ClientError, Misplaced, Overloaded
from cellmesh.cell.client.remotes import Notice
from cellmesh.cell.peers.direct import Undelivered
from cellmesh.cell.remotes.notice_sender import _NoticeSender
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.service import Service
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.remote_links import Refusal, Silent
from cellmesh.journal.records import Kind
from cellmesh.journal.store.contract import StoreError
from cellmesh.placement.ladder import Candidate
from tests.simulation.documents import REMOTE, REMOTE_WORKFLOW
from tests.simulation.mesh import Mesh
from tests.simulation.scenario import Scenario

CALLER = "shop"
CALL_SECONDS = 2


class Remotes(Scenario):
    def __init__(self, world):
        super().__init__(world)
        self._depot = Mesh(world, REMOTE)
        self._settings = RemoteSettings(
            secrets={REMOTE: (DEFAULT_TENANT,)},
            url="https://shop.invalid",
            poll_seconds=self.random.choice((1, 2)),
            silences=self.random.choice((2, 30)),
            notice_tries=3,
        )
        self._caller = None

    def replacements(self):
        client = SimpleNamespace(call=self._call, aclose=self.world.network.close)
        return {
            "cellmesh.cell.remotes.http_client.RemoteClient": lambda remote, secret, tls: client,
            "cellmesh.cell.runtime.cell.load_secrets": lambda config: {REMOTE: "unchecked"},
        }

    def settings(self):
        return {"remotes": self._settings}

    async def prepare(self):
        depot, world = self._depot, self.world
        for name in ("de-1", "de-2")[: self.random.choice((1, 1, 2))]:
            depot.add_host(name, "secret", {}, [self._send_notices])
        work = {"type": "skill", "skill": "work"}
        nodes = {
            "skill9000": {**work, "input": {"bait": "${{ input.bait }}"}, "set": {"stage": "packed"}},
            "skill9001": {**work, "input": {"script": "${{ input.script }}"}},
        }
        edges = [{"from": "skill9000", "to": "skill9001"}]
        await depot.people.client.publish(
            world.author.plain(REMOTE_WORKFLOW, nodes, edges, output="${{ nodes.skill9000 }}")
        )
        self._caller = (await depot.people.client.add_caller(CALLER)).caller
        await world.until_no(lambda: any(host.cell is None for host in depot.hosts.values()))
        saved = await LocalClient(self.mesh.storage, self.mesh.hosts["eu-1"].cell).save_remote(
            REMOTE,
            url="https://depot.invalid",
            client_id=self._caller.client_id,
            secret=REMOTE,
            clearance="secret",
            notices=self.random.random() < 0.6,
        )
        assert saved.warning is None, saved.warning

    async def _call(self, request, proof):
        """As `RemoteClient` and the HTTP API behind it, to whichever cell a load balancer picks."""

        async def serve(cell):
            certificate = cell.identity.certificate
            serving = Candidate(
                cell.identity.name, topology=certificate.topology, clearance=certificate.clearance
            )
            try:
                answer = await Service(cell.storage, cell, serving).perform(
                    request, DEFAULT_TENANT, self._caller, proof
                )
            except (StoreError, Overloaded, Misplaced) as error:
                return Silent(str(error))
            except ClientError as error:
                return Refusal(str(error))
            return msgspec.json.decode(msgspec.json.encode(answer), type=request.operation.answer)

        try:
            return await self.world.network.request(
                self.random.choice([*self._depot.hosts]), serve, CALL_SECONDS
            )
        except Undelivered as error:
            raise Silent(str(error)) from None

    async def _send_notices(self, storage, session):
        await _NoticeSender(storage, session, self._settings, SimpleNamespace(post=self._post)).work()

    @asynccontextmanager
    async def _post(self, address, *, data, **_):
        serve = partial(self._hear, msgspec.json.decode(data, type=Notice))
        try:
            status = await self.world.network.request(
                self.random.choice([*self.mesh.hosts]), serve, CALL_SECONDS
            )
        except Undelivered:
            raise TimeoutError from None
        yield SimpleNamespace(status=status)

    async def _hear(self, notice, cell):
        try:
            await cell.sweep.hear(DEFAULT_TENANT, REMOTE, notice.data)
        except StoreError:
            return 503
        self.world.counts["notice"] += 1
        return 204

    async def check(self):
        """The audit then compares each child's input, output and seal with what its parent recorded."""
        fail, depot = self.world.fail, self._depot
        bodies = [body for journal in self.mesh.referee.journals.values() for body in journal]
        news = [
            body for body in bodies if body.kind in (Kind.CHILD, Kind.CHILD_ENDED) and "remote" in body.detail
        ]
        children = {run: start["start_key"] for run, start in depot.referee.tops().items()}
        launches = {
            body.detail["run"]: keys.start_key(
                depot.storage.keyring, DEFAULT_TENANT, CALLER, REMOTE_WORKFLOW, body.detail["key"]
            )
            for body in news
            if body.kind is Kind.CHILD
        }
        if extra := Counter(children.values()) - Counter(set(launches.values())):
            fail(f"remotes: more children ran than were launched, under the keys {list(extra)}")
        endings = [body for body in news if body.kind is Kind.CHILD_ENDED]
        if sorted(body.detail["run"] for body in endings) != sorted(launches):
            fail("remotes: a launch has no result, or two")
        for body in endings:
            ran = [run for run, key in children.items() if key == launches[body.detail["run"]]]
            if "seal" in body.detail:
                self.world.counts["remote child"] += 1
                if ran != [body.detail["remote_run"]]:
                    fail(f"remotes: {body.run} has the result of another child than {ran}")
            elif ran and body.outcome == "unstarted":
                fail(f"remotes: {body.run} says that its child never began, and {ran} did")
