"""Every call that this mesh makes to a remote. Each is checked against the remote's record as it is now."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cellmesh.cell.client import operations as ops
from cellmesh.cell.client import remotes as wire
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.remotes import Remote, Terms
from cellmesh.cell.client.views import Definition
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.service.identity.proofs import takes_names
from cellmesh.cell.service.remotes import records as records
from cellmesh.cell.worker import members
from cellmesh.coordinator.core.ids import RUN_ID
from cellmesh.coordinator.core.origin import Ending
from cellmesh.coordinator.runs.remote_links import Absent, Launch, Link, Refusal, Silent, Standing
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import MAX_COMPUTED_BYTES, NotJson, decode, encode
from cellmesh.executors.details import Scheme
from cellmesh.executors.human_approval import initiators
from cellmesh.journal.store import renewable
from cellmesh.journal.store.renewable import Renewable
from cellmesh.placement.ladder import Candidate, Requirements, first_failed

if TYPE_CHECKING:
    from ssl import SSLContext

    from cellmesh.cell.remotes.http_client import RemoteClient


class Gateway:
    """The driver's `Remotes` and the service's `RemoteGateway`."""

    def __init__(self, storage: Storage, settings: RemoteSettings, secrets: Mapping[str, str]) -> None:
        self._storage, self._settings, self._secrets = storage, settings, secrets
        self.plain_hosts, self.poll_seconds = settings.plain_hosts, settings.poll_seconds
        self.silences = settings.silences
        self._clients: dict[tuple[str, str], tuple[object, RemoteClient]] = {}

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1][1].aclose()

    async def choose(self, tenant: str, asked: str) -> str:
        storage = self._storage
        return (await records.usable(storage, tenant, await records.resolve(storage, tenant, asked))).name

    async def start(self, link: Link, launch: Launch) -> Standing:
        remote = await records.usable(self._storage, link.tenant, link.remote)
        self._check_cleared(remote, launch.need)
        first, *others = initiators(launch.initiator, launch.rerun_by) or (None,)
        client = await self._client(link.tenant, remote)
        proof = await _proof(client, remote, first)
        request = q.Start(
            workflow=link.workflow,
            input=launch.input,
            key=link.key,
            label=launch.label,
            correlation=launch.correlation,
            notify_status=launch.notify_status,
            notify_variables=link.variables,
            hops=launch.hops,
            traceparent=launch.traceparent,
            rerun_by=tuple(filter(None, others)) if proof else (),
        )
        try:
            run = await client.call(request, proof)
        except Refusal as refusal:
            if refusal.field != "anonymous":  # Sent only when asked for: an older mesh refuses the field.
                raise
            if first is not None:
                raise Refusal(
                    f"{link.workflow} has a `two_person` approval, and the remote cannot be told who started "
                    "this run: have it grant the proof `asserted`, or give the node `initiator: none`"
                ) from None
            run = await client.call(replace(request, anonymous=True), proof)
        if not RUN_ID.fullmatch(run.id):
            raise Silent(f"{remote.url} does not answer as a cell does")
        try:  # A start tells of the run as it was made, and it may have ended in that same commit.
            return await self.standing(link, run.id)
        except Silent:
            return Standing(run=run.id, status=run.status, sequence=0)

    async def standing(self, link: Link, run: str) -> Standing:
        """It has a seal if it has ended. Raises `Silent`."""
        standing = await self._ask(link, wire.GetStanding(run=run, after=link.sequence))
        ended = standing.status.final
        if (
            standing.run != run
            or ended != (standing.seal is not None)
            or ended != (standing.mesh is not None)
        ):
            raise Absent("its answer is not about this run, or lacks the seal")
        try:
            decode(encode(Ending(standing.output, standing.error), MAX_COMPUTED_BYTES))
            decode(encode(standing.variables))
        except NotJson as error:
            raise Absent(f"its answer cannot be kept: {error}") from None
        return standing

    async def withdraw(self, link: Link) -> str | None:
        """Cancel the child by its key. None if there is none, and now never will be. Raises `Silent`."""
        return (await self._ask(link, wire.Withdraw(workflow=link.workflow, key=link.key))).run

    async def handshake(self, tenant: str, remote: Remote) -> Terms:
        base = await self._own_url() if remote.notices else None
        request = wire.Handshake(
            oldest_wire=wire.OLDEST_WIRE,
            wire=wire.WIRE,
            notice_url=base and base.rstrip("/") + wire.NOTICE_PATH + records.inlet(tenant, remote.name),
            presence_url=remote.presence_url,
            form_url=remote.form_url,
        )
        return await (await self._client(tenant, remote)).call(request, None)

    async def workflows(self, tenant: str, remote: Remote) -> list[Definition]:
        return await (await self._client(tenant, remote)).call(q.ListDefinitions(), None)

    async def _ask(self, link: Link, request: ops.Request[ops.A]) -> ops.A:
        """The child exists or may, so a refusal is no reason to give it up."""
        try:
            remote = await records.usable(self._storage, link.tenant, link.remote)
            return await (await self._client(link.tenant, remote)).call(request, None)
        except Refusal as refusal:
            raise Absent(str(refusal)) from None

    async def _client(self, tenant: str, remote: Remote) -> "RemoteClient":
        from cellmesh.cell.remotes.http_client import RemoteClient  # Most runs never need an HTTP client.

        try:
            wire.checked_address(remote.url, "url", self.plain_hosts)
        except Invalid as error:
            raise Refusal(str(error)) from None
        if remote.secret not in self._secrets or tenant not in self._settings.secrets.get(remote.secret, ()):
            raise Refusal(
                f"the cell has no secret {remote.secret!r} for the tenant {tenant!r}: in the file given to "
                "--config, declare it under `secrets` and list the tenant under `remotes.secrets`"
            )
        tls = self._authority.latest()
        reach = (remote.url, remote.client_id, self._secrets[remote.secret], remote.timeout, tls)
        known, old = self._clients.get((tenant, remote.name), (None, None))
        if old is not None and known == reach:
            return old
        client = RemoteClient(remote, self._secrets[remote.secret], tls)
        self._clients[tenant, remote.name] = reach, client
        if old is not None:
            await old.aclose()
        return client

    @cached_property
    def _authority(self) -> Renewable["SSLContext | None"]:
        return authority(self._settings)

    def _check_cleared(self, remote: Remote, need: Requirements) -> None:
        levels = self._storage.trust.levels
        there = Candidate(remote.name, topology=remote.topology, clearance=remote.clearance or levels[0])
        if rung := first_failed(need, there, levels):
            raise Refusal(
                f"the remote {remote.name!r} lacks the {rung} that this step's data needs, so nothing was "
                f"sent: declassify the data, or record it with `cellmesh admin remotes save --{rung}`"
            )

    async def _own_url(self) -> str | None:
        if self._settings.url is not None:
            return self._settings.url
        live = await members.live(self._storage.store, self._storage.trust)
        return next((member.url for member, _ in live if member.url), None)


def authority(settings: RemoteSettings) -> Renewable["SSLContext | None"]:
    """Raises `Refusal`."""
    try:
        return renewable.authority(settings.ca)
    except OSError as error:
        raise Refusal(f"`remotes.ca` cannot be used as certificates: {error.strerror}") from None


async def _proof(client: "RemoteClient", remote: Remote, initiator: str | None) -> Proof | None:
    """A remote that takes no names from us gets an anonymous start. Its grants may change at any time."""
    if initiator is None:
        return None
    if (granted := (await client.call(q.GetMe(), None)).takes_names) is None:  # It is of an earlier version.
        granted = remote.partner is None or takes_names(remote.partner)
    return Proof(Scheme.ASSERTED, initiator) if granted else None
