"""The one client. A transport takes its requests to a service in this process, or to a cell over HTTP."""

import asyncio
import copy
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol, Self

from cellmesh.cell.client import attachments, bulk, erasure, workflows
from cellmesh.cell.client import inspection as i
from cellmesh.cell.client import remotes as r
from cellmesh.cell.client import requests as q
from cellmesh.cell.client import schedules as s
from cellmesh.cell.client.admin_log import ExportTenant, GetAdminLog
from cellmesh.cell.client.documents import Document, published_name, sources_of
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.methods import method, performs, streams
from cellmesh.cell.client.migration import Migrate, Migration
from cellmesh.cell.client.mocks import Mock, mock_file
from cellmesh.cell.client.operations import A, Request, checked, parse
from cellmesh.cell.client.people import Proof, signed_vote
from cellmesh.cell.client.views import Answer, Definition, Run
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.executors.details import Scheme
from cellmesh.journal.certificates import Identity
from cellmesh.journal.store.contract import Unavailable

WAIT_SECONDS = 25.0
"""Of each request of a long wait: less than proxies commonly allow."""
LAST_LOOK_SECONDS = 10.0
"""How long past its timeout a wait gives the store to say how the run stands."""

Voter = Identity | str | None
"""A key that signs, a name that is asserted, or whoever the client is `acting_for`."""


class Transport(Protocol):
    async def call(self, request: Request[A], proof: Proof | None) -> A: ...

    async def read(self, document: Document) -> Workflow:
        """With all that it includes, from files and from the mesh."""
        ...


class Methods:
    """What `Client` and `BlockingClient` share."""

    _transport: Transport
    _proof: Proof | None = None

    get = performs(q.GetRun)
    follow = streams(q.Follow)
    runs = performs(q.ListRuns)
    incidents = performs(q.ListIncidents)
    unplaced = performs(q.ListUnplaced)
    variables = performs(q.GetVariables)
    set_variable = performs(q.SetVariable)
    journal = streams(q.GetJournal)
    export_chunks = streams(q.Export)
    graph = performs(i.GetGraph)
    payloads = performs(i.GetPayloads)
    transcript = performs(i.GetTranscript)
    rerun_point = performs(i.GetRerunPoint)
    logs = streams(attachments.GetLogs)
    verify = performs(i.Verify)
    explain = performs(i.Explain)
    erase = performs(erasure.Erase)
    cancel = performs(q.Cancel)
    pause = performs(q.Pause)
    resume = performs(q.Release)
    signal = performs(q.Signal)
    signal_all = performs(bulk.SignalAll)
    view_step = performs(q.ViewStep)
    approvals = performs(q.ListApprovals)
    approval = performs(q.GetApproval)

    cells = performs(i.ListCells)
    definitions = performs(q.ListDefinitions)
    versions = performs(workflows.ListVersions)
    workflow_graph = performs(workflows.GetWorkflowGraph)
    publish_contract = performs(q.PublishContract)
    schedules = performs(s.ListSchedules)
    save_schedule = performs(s.SaveSchedule)
    pause_schedule = performs(s.PauseSchedule)
    resume_schedule = performs(s.ResumeSchedule)
    trigger_schedule = performs(s.TriggerSchedule)
    remove_schedule = performs(s.RemoveSchedule)
    remotes = performs(r.ListRemotes)
    remote_workflows = performs(r.ListRemoteWorkflows)
    save_remote = performs(r.SaveRemote)
    remove_remote = performs(r.RemoveRemote)

    callers = performs(q.ListCallers)
    add_caller = performs(q.AddCaller)
    change_caller = performs(q.ChangeCaller)
    rotate_secret = performs(q.RotateSecret)
    remove_caller = performs(q.RemoveCaller)
    people = performs(q.ListPeople)
    save_person = performs(q.SavePerson)
    remove_person = performs(q.RemovePerson)
    sign_in_link = performs(q.MakeSignInLink)
    admin_log = performs(GetAdminLog)
    export_tenant = streams(ExportTenant)
    me = performs(q.GetMe)
    redeem_presence = performs(q.RedeemPresence)
    presence_status = performs(q.GetPresence)

    def acting_for(self, person: str | Proof | None) -> Self:
        """Get a client whose calls carry a proof of `person`. A name is `asserted`; None changes nothing."""
        if person is None:
            return self
        acting = copy.copy(self)
        acting._proof = person if isinstance(person, Proof) else Proof(Scheme.ASSERTED, person)
        return acting

    @method
    async def call(self, request: Request[A]) -> A:
        """Check any `request` of cellmesh.cell.client, perform it and get its answer."""
        return await self._transport.call(checked(request), self._proof)

    async def _pin(self, document: Document) -> tuple[str, ...]:
        return sources_of(await self._transport.read(document))

    @method
    async def start(
        self,
        workflow: Document,
        input: Json = None,
        *,
        key: str | None = None,
        label: str | None = None,
        correlation: str | None = None,
        initiator: str | None = None,
        anonymous: bool = False,
        notify_status: bool = False,
        notify_variables: Sequence[str] = (),
        mock: Mock | None = None,
    ) -> Run:
        """Start a `workflow` (path, published name or data) on `input`, and get the run once it is durable.

        The same `key` gives the first run again, or `Conflict` for other input. `label` and `correlation` are
        for finding it. Unless `anonymous`, a `two_person` approval needs an `initiator`. `notify_status` and
        `notify_variables` ask for notices; `mock` replaces all effects. Raises `DocumentError`, `NotFound`.
        """
        name = published_name(workflow)
        request = q.Start(
            workflow=name,
            sources=await self._pin(workflow) if name is None else None,
            input=input,
            key=key,
            label=label,
            correlation=correlation,
            notify_status=notify_status,
            notify_variables=notify_variables,
            mock=None if mock is None else mock_file(mock),
            anonymous=anonymous,
        )
        return await self.acting_for(initiator).call(request)

    @method
    async def export(self, run: str, *, wait: bool = True) -> bytes:
        """Get a bundle of a `run` and its children, for `cellmesh verify`. `export_chunks` streams it.

        With `wait`, up to 5 s go to a new checkpoint of the ledger if that anchors the run. Raises
        `NotFound`, or `Conflict` if no cell has taken the run yet.
        """
        return b"".join([chunk async for chunk in await self.call(q.Export(run, wait=wait))])

    @method
    async def download(self, run: str, file: Json, to: str | os.PathLike[str] = ".") -> Path:
        """Save a `file` from the output of a `run`, or of one of its steps, and get its path.

        `to` is a folder or a file. Raises `NotFound`, or `Conflict` if the content has another hash.
        """
        return await attachments.download(self.call, run, file, Path(to))

    @method
    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """Get a `run` once it has ended, or after `timeout` seconds as it stands. Raises `NotFound`."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise Invalid("timeout must be a number of seconds, 0 or more", "timeout")
        if timeout is None:
            return await self._wait(run, float("inf"))
        try:
            async with asyncio.timeout(timeout + LAST_LOOK_SECONDS):
                return await self._wait(run, timeout)
        except TimeoutError:
            raise Unavailable(f"the mesh does not say how the run {run} stands: check its store") from None

    async def _wait(self, run: str, seconds: float) -> Run:
        now = asyncio.get_running_loop().time
        deadline = now() + seconds
        while True:
            left = max(deadline - now(), 0)
            found = await self.call(q.Wait(run, timeout=min(left, WAIT_SECONDS)))
            if found.status.final or left <= WAIT_SECONDS:
                return found

    @method
    async def rerun(
        self,
        run: str,
        node: str | None = None,
        *,
        workflow: Document | None = None,
        key: str | None = None,
        again: bool = False,
        initiator: str | None = None,
        anonymous: bool = False,
    ) -> Run:
        """Get a new run that reuses the results of an ended `run`, but for `node` and what follows it.

        `workflow` is a newer document; `key`, `initiator` and `anonymous` are as in `start`. Raises
        `NotFound`, or `Conflict` if the run is live, was mocked, or was rerun before and `again` is not set.
        """
        name = None if workflow is None else published_name(workflow)
        sources = await self._pin(workflow) if workflow is not None and name is None else None
        request = q.Rerun(
            run, node=node, workflow=name, sources=sources, key=key, again=again, anonymous=anonymous
        )
        return await self.acting_for(initiator).call(request)

    @method
    async def select(self, /, verb: str, where: Mapping[str, Any], **arguments: Any) -> bulk.Selection:
        """Get the runs that pass the filters of `runs` in `where` and still need an operation, for `apply`.

        `verb` names it: cancel, pause, resume, rerun, migrate, resolve or signal. `arguments` are its own.
        """
        if "to" in arguments:
            arguments["workflow"] = arguments.pop("to")
        if (document := arguments.get("workflow")) is not None and published_name(document) is None:
            arguments |= {"workflow": None, "sources": await self._pin(document)}
        filters = parse(q.Filtered, where).filters()
        if absent := [name for name, value in where.items() if value is None]:
            raise Invalid(f"{absent[0]} is None, which every run would pass: leave it out", absent[0])
        return await bulk.select(self.call, bulk.Bulk(verb=verb, arguments=arguments, **filters))

    @method
    async def apply(
        self, selection: bulk.Selection, progress: Callable[[bulk.Outcome], object] | None = None
    ) -> list[bulk.Outcome]:
        """Do its operation to each run of a `selection`, and get the outcomes. `progress` gets each too.

        If it is interrupted, select and apply again: nothing is done twice.
        """
        return await bulk.apply(self.call, selection, progress)

    @method
    async def backfill_schedule(
        self, name: str, since: datetime, until: datetime | None = None, *, dry_run: bool = False
    ) -> list[s.Firing]:
        """Start a run for each due time of the schedule `name` that has had none, and get what came of each.

        The times are those from `since` and before `until`, or now. `dry_run` starts nothing. Raises
        `NotFound`, or `Overloaded` once 100,000 runs are queued: repeat it later for the rest.
        """
        firings: list[s.Firing] = []
        while True:
            part = await self.call(s.BackfillSchedule(name=name, since=since, until=until, dry_run=dry_run))
            firings += part.firings
            if part.rest is None:
                return firings
            since = part.rest

    @method
    async def migrate(
        self, run: str, to: Document, *, dry_run: bool = False, operator: str | None = None
    ) -> Migration:
        """Move a live `run` `to` another document, and get the changes. The journal names the `operator`.

        `dry_run` only says what would change, or why not. Raises `NotFound`, or `Conflict` if it is refused.
        """
        name = published_name(to)
        sources = await self._pin(to) if name is None else None
        return await self.acting_for(operator).call(
            Migrate(run, workflow=name, sources=sources, dry_run=dry_run)
        )

    @method
    async def publish(self, workflow: Document) -> Definition:
        """Publish a `workflow` (a path or data) under its name, and get its entry. Raises `DocumentError`."""
        return await self.call(q.Publish(sources=await self._pin(workflow)))

    @method
    async def explain_document(self, workflow: Document, node: str) -> list[i.Ruling]:
        """Say which live cell would now get a `node` of a `workflow`, and why. Raises `DocumentError`."""
        return await self.call(i.ExplainDocument(sources=await self._pin(workflow), node=node))

    @method
    async def send(
        self, agent: str, message: Json, *, id: str | None = None, clearance: str | None = None
    ) -> bool:
        """Add a `message` to the inbox of an `agent`. False if it was sent before under this `id`.

        Only a step of its `clearance` or above takes it. By default it has the lowest level.
        Raises `Conflict` if the id was used for another message, and `Overloaded` if the inbox is full.
        """
        return (await self.call(q.Send(agent=agent, message=message, id=id, clearance=clearance))).fresh

    @method
    async def approve(
        self,
        run: str,
        person: Voter = None,
        *,
        node: str | None = None,
        comment: str = "",
        answers: Json = None,
    ) -> None:
        """Approve a step of a `run` as `person`, a name or a key that signs, with a `comment` and `answers`.

        `node` chooses among several. Raises `NotFound`, `Unproven`, or `Conflict` if the vote cannot count.
        """
        await self._vote(q.Vote(run, vote="approved", node=node, comment=comment, answers=answers), person)

    @method
    async def reject(
        self, run: str, person: Voter = None, *, node: str | None = None, comment: str = ""
    ) -> None:
        """Vote against a step of a `run`. `person`, `node`, `comment` and the errors are as in `approve`."""
        await self._vote(q.Vote(run, vote="rejected", node=node, comment=comment), person)

    async def _vote(self, vote: q.Vote, person: Voter) -> None:
        if isinstance(person, Identity):
            ballot = await self.call(q.GetBallot(checked(vote).run, node=vote.node))
            signed = signed_vote(ballot, person, vote.vote, vote.comment, vote.answers)
            await self.call(q.Vote(vote.run, vote=vote.vote, signed=signed))
        else:
            await self.acting_for(person).call(vote)

    @method
    async def access_step(self, handle: str, *, context: Json = None, person: str | None = None) -> Answer:
        """Ask whether `person`, with `context`, could resume the step with a `handle`. Raises `NotFound`."""
        return await self.acting_for(person).call(q.AccessStep(handle, context))

    @method
    async def resume_step(
        self,
        handle: str,
        data: Json = None,
        *,
        outcome: str | None = None,
        context: Json = None,
        comment: str = "",
        person: Voter = None,
    ) -> Answer:
        """Answer the step with a `handle` and a `context`, and get its reply. Raises `NotFound`.

        `data` is a link's message, or a vote's answers. `outcome`, `comment` and `person` make up a vote.
        """
        request = q.ResumeStep(handle, context, outcome=outcome, data=data, comment=comment)
        if not isinstance(person, Identity):
            return await self.acting_for(person).call(request)
        if (ballot := (await self.view_step(checked(request).handle)).ballot) is not None:
            signed = signed_vote(ballot, person, outcome or "", comment, data)
            request = q.ResumeStep(handle, context, outcome=outcome, signed=signed)
        return await self.call(request)

    @method
    async def resolve(
        self,
        run: str,
        action: str,
        *,
        node: str | None = None,
        output: Json = None,
        attempt: int | None = None,
        incident: int | None = None,
        operator: str | None = None,
    ) -> None:
        """Answer an incident of a `run`, at `node` if it has several. The journal names the `operator`.

        `action` is retry, supply (an `output`), skip, cancel_branch or fail. Give the `attempt` or `incident`
        of the step that you saw, and a later one is left alone. Raises `NotFound`, `Conflict`.
        """
        request = q.Resolve(run, action=action, node=node, output=output, attempt=attempt, incident=incident)
        await self.acting_for(operator).call(request)


class Client(Methods):
    """What `async with` gives for `cellmesh.open` and `cellmesh.connect`.

    Besides what it names, any method may raise `Invalid` for a wrong argument, `Unavailable` if the mesh does
    not answer and, over HTTP, `Unauthenticated`, `Forbidden`, `Misplaced` or `Overloaded`.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport


async def read_document(client: Client, document: Document) -> Workflow:
    """As the client's methods do, which take the result as it is. Raises `DocumentError`."""
    return await client._transport.read(document)
