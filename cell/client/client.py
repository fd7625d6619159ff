"""The one client. A transport takes its requests to a service in this process, or to a cell over HTTP."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Any, Literal, Protocol, Self, Unpack, cast

from cellmesh.cell.client import inspection, schedules
from cellmesh.cell.client import operations as ops
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.documents import Document, published_name
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.mocks import Mock, mock_file
from cellmesh.cell.client.operations import A, Operation, Q, Stream
from cellmesh.cell.client.people import Proof, signed_vote
from cellmesh.cell.client.remotes import (
    REMOTES,
    REMOVE_REMOTE,
    SAVE_REMOTE,
    ListRemotes,
    Remote,
    RemoteChanges,
    RemoveRemote,
    Saved,
    SaveRemote,
)
from cellmesh.cell.client.schedules import CatchUp, Overlap, Schedule
from cellmesh.cell.client.views import (
    Answer,
    Approvals,
    Caller,
    Credentials,
    Definition,
    Entry,
    Event,
    Me,
    Page,
    Person,
    Presence,
    PresenceKey,
    Run,
    SignInLink,
    StepView,
)
from cellmesh.coordinator.core.origin import Status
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
    async def call(self, operation: Operation[Q, A], request: Q, proof: Proof | None) -> A: ...

    def stream(self, operation: Stream[Q, A], request: Q, proof: Proof | None) -> AsyncGenerator[A, None]: ...

    async def pin(self, document: Document) -> tuple[str, ...]:
        """The sources of a document and of all that it includes."""


class Client:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._proof: Proof | None = None

    def acting_for(self, person: str | Proof | None) -> Self:
        """A client whose calls carry this proof. A name alone is `asserted`; None changes nothing."""
        if person is None:
            return self
        twin = copy.copy(self)
        twin._proof = person if isinstance(person, Proof) else Proof(Scheme.ASSERTED, person)
        return twin

    async def call(self, operation: Operation[Q, A], request: Q) -> A:
        """Perform any operation of the table."""
        return await self._transport.call(operation, q.checked(request), self._proof)

    async def start(
        self,
        workflow: Document,
        input: Json = None,
        *,
        key: str | None = None,
        label: str | None = None,
        correlation: str | None = None,
        initiator: str | None = None,
        anonymous: bool = True,
        notify_status: bool = False,
        notify_variables: Sequence[str] = (),
        mock: Mock | None = None,
    ) -> Run:
        """Returns once the run is durable. The same `key` again gives the first run.

        With `anonymous=False`, a document with a `two_person` approval is refused unless a person starts it.
        """
        name = published_name(workflow)
        request = q.Start(
            workflow=name,
            sources=await self._transport.pin(workflow) if name is None else None,
            input=input,
            key=key,
            label=label,
            correlation=correlation,
            notify_status=notify_status,
            notify_variables=_as_given(notify_variables),
            mock=None if mock is None else mock_file(mock),
            anonymous=anonymous,
        )
        return await self.acting_for(initiator).call(ops.START, request)

    async def get(self, run: str) -> Run:
        """With its output or error once it has ended, and until then with its live steps."""
        return await self.call(ops.GET, q.GetRun(run=run))

    async def wait(self, run: str, timeout: float | None = None) -> Run:
        """Until the run has ended. After `timeout` seconds it returns the run as it stands."""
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
            found = await self.call(ops.WAIT, q.Wait(run=run, timeout=min(left, WAIT_SECONDS)))
            if found.status.final or left <= WAIT_SECONDS:
                return found

    async def follow(self, run: str, *, after: int = -1) -> AsyncGenerator[Event, None]:
        """Each entry past the `seq` `after`, as it is written, and then the run as it ended."""
        request = q.checked(q.Follow(run=run, after=after))
        async with aclosing(self._transport.stream(ops.FOLLOW, request, self._proof)) as events:
            async for event in events:
                yield event

    async def runs(
        self,
        *,
        status: Status | str | None = None,
        live: bool = False,
        workflow: str | None = None,
        label: str | None = None,
        correlation: str | None = None,
        initiator: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page:
        """Newest first. A page may be short and still have a cursor."""
        request = q.ListRuns(
            status=_as_given(status),
            live=live,
            workflow=workflow,
            label=label,
            correlation=correlation,
            initiator=initiator,
            since=since,
            until=until,
            limit=limit,
            cursor=cursor,
        )
        return await self.call(ops.RUNS, request)

    async def incidents(self, *, limit: int = 50, cursor: str | None = None) -> Page:
        """The runs that need an operator, each with its held steps."""
        return await self.call(ops.INCIDENTS, q.ListIncidents(limit=limit, cursor=cursor))

    async def variables(self, run: str) -> dict[str, Json]:
        return await self.call(ops.VARIABLES, q.GetVariables(run=run))

    async def journal(self, run: str) -> AsyncGenerator[Entry, None]:
        """The entries so far. They are shown as stored: `verify` is what checks them."""
        async with aclosing(
            self._transport.stream(ops.JOURNAL, q.GetJournal(run=run), self._proof)
        ) as entries:
            async for entry in entries:
                yield entry

    async def export(self, run: str) -> bytes:
        """A bundle of the run and of its children."""
        return await self.call(ops.EXPORT, q.Export(run=run))

    async def graph(self, run: str) -> inspection.RunGraph:
        return await self.call(ops.GRAPH, inspection.GetGraph(run=run))

    async def payloads(self, run: str, node: str = "") -> list[inspection.Payload]:
        """The latest inputs and outputs of a step or, with no `node`, of the run itself."""
        return await self.call(ops.PAYLOADS, inspection.GetPayloads(run=run, node=node))

    async def verify(self, run: str) -> inspection.Verification:
        """The verdict of whoever answers the call. An auditor checks the `export` instead."""
        return await self.call(ops.VERIFY, inspection.Verify(run=run))

    async def explain(self, run: str, address: str) -> list[inspection.Ruling]:
        """Where the node at this address of the run's `graph` would run now, and why."""
        return await self.call(ops.EXPLAIN, inspection.Explain(run=run, address=address))

    async def explain_document(self, workflow: Document, node: str) -> list[inspection.Ruling]:
        """Where the node with this id would run now, and why."""
        sources = await self._transport.pin(workflow)
        return await self.call(ops.EXPLAIN_DOCUMENT, inspection.ExplainDocument(sources=sources, node=node))

    async def cells(self) -> list[inspection.LiveCell]:
        return await self.call(ops.CELLS, inspection.ListCells())

    async def definitions(self) -> list[Definition]:
        return await self.call(ops.DEFINITIONS, q.ListDefinitions())

    async def cancel(self, run: str) -> Run:
        """Cancels its children too. A run that has ended, or is ending, is left as it is."""
        return await self.call(ops.CANCEL, q.Cancel(run=run))

    async def set_variable(self, run: str, name: str, value: Json) -> None:
        await self.call(ops.SET_VARIABLE, q.SetVariable(run=run, name=name, value=value))

    async def signal(
        self,
        run: str,
        message: Json = None,
        *,
        node: str | None = None,
        outcome: str | None = None,
        context: Json = None,
    ) -> None:
        """Give a message to an `inbox` step with `link: true`."""
        await self.call(
            ops.SIGNAL, q.Signal(run=run, node=node, message=message, outcome=outcome, context=context)
        )

    async def send(self, agent: str, message: Json, *, id: str | None = None) -> bool:
        """Add a message to an agent's inbox. False if one with this id was sent before."""
        return (await self.call(ops.SEND, q.Send(agent=agent, message=message, id=id))).fresh

    async def approve(
        self,
        run: str,
        person: Voter = None,
        *,
        node: str | None = None,
        comment: str = "",
        answers: Json = None,
    ) -> None:
        await self._vote(run, person, "approved", node, comment, answers)

    async def reject(
        self, run: str, person: Voter = None, *, node: str | None = None, comment: str = ""
    ) -> None:
        await self._vote(run, person, "rejected", node, comment, None)

    async def view_step(self, handle: str, *, context: Json = None) -> StepView:
        return await self.call(ops.VIEW_STEP, q.ViewStep(handle=handle, context=context))

    async def access_step(self, handle: str, *, context: Json = None, person: str | None = None) -> Answer:
        """`open` if this person, with this context, could resume the step."""
        return await self.acting_for(person).call(
            ops.ACCESS_STEP, q.AccessStep(handle=handle, context=context)
        )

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
        """`data` is a link's message, or the answers of a vote."""
        request = q.ResumeStep(handle=handle, context=context, outcome=outcome, data=data, comment=comment)
        if not isinstance(person, Identity):
            return await self.acting_for(person).call(ops.RESUME_STEP, request)
        q.checked(request)
        if (ballot := (await self.view_step(handle)).ballot) is not None:
            signed = signed_vote(ballot, person, outcome or "", comment, data)
            request = q.ResumeStep(handle=handle, context=context, outcome=outcome, signed=signed)
        return await self.call(ops.RESUME_STEP, request)

    async def resolve(
        self,
        run: str,
        action: str,
        *,
        node: str | None = None,
        output: Json = None,
        operator: str | None = None,
    ) -> None:
        """Tell an incident to `retry`, `supply`, `skip`, `cancel_branch` or `fail`."""
        request = q.Resolve(run=run, action=_as_given(action), node=node, output=output)
        await self.acting_for(operator).call(ops.RESOLVE, request)

    async def pause(self, run: str) -> Run:
        """No further step of the run or its children begins. Steps under way finish, and time goes on."""
        return await self.call(ops.PAUSE, q.Pause(run=run))

    async def resume(self, run: str, *, keep_paused: bool = False) -> Run:
        """End a pause, have the cell take the run, and let cells try again one that was held as damaged."""
        return await self.call(ops.RELEASE, q.Release(run=run, keep_paused=keep_paused))

    async def rerun(
        self,
        run: str,
        node: str | None = None,
        *,
        workflow: Document | None = None,
        key: str | None = None,
        again: bool = False,
        initiator: str | None = None,
        anonymous: bool = True,
    ) -> Run:
        """A new run that reuses an ended one's results, but for `node` and what follows it.

        A run that has been rerun before is refused unless `again`. The `initiator` joins the old run's.
        """
        name = None if workflow is None else published_name(workflow)
        sources = await self._transport.pin(workflow) if workflow is not None and name is None else None
        request = q.Rerun(
            run=run, node=node, workflow=name, sources=sources, key=key, again=again, anonymous=anonymous
        )
        return await self.acting_for(initiator).call(ops.RERUN, request)

    async def publish(self, workflow: Document) -> Definition:
        return await self.call(ops.PUBLISH, q.Publish(sources=await self._transport.pin(workflow)))

    async def publish_contract(self, name: str, terms: Json) -> None:
        await self.call(ops.PUBLISH_CONTRACT, q.PublishContract(name=name, terms=terms))

    async def callers(self) -> list[Caller]:
        return await self.call(ops.CALLERS, q.ListCallers())

    async def add_caller(
        self,
        name: str,
        *,
        scopes: Sequence[str] = ("read", "drive"),
        proofs: Sequence[str] = (),
        identity_scheme: str = q.ACCOUNT,
        presence_return: str | None = None,
    ) -> Credentials:
        request = q.AddCaller(
            name=name,
            scopes=_as_given(scopes),
            proofs=_as_given(proofs),
            identity_scheme=identity_scheme,
            presence_return=presence_return,
        )
        return await self.call(ops.ADD_CALLER, request)

    async def change_caller(
        self,
        name: str,
        *,
        scopes: Sequence[str] | None = None,
        proofs: Sequence[str] | None = None,
        identity_scheme: str | None = None,
        presence_return: str | None = None,
    ) -> Caller:
        request = q.ChangeCaller(
            name=name,
            scopes=_as_given(scopes),
            proofs=_as_given(proofs),
            identity_scheme=identity_scheme,
            presence_return=presence_return,
        )
        return await self.call(ops.CHANGE_CALLER, request)

    async def rotate_secret(self, name: str) -> Credentials:
        return await self.call(ops.ROTATE_SECRET, q.RotateSecret(name=name))

    async def remove_caller(self, name: str) -> None:
        await self.call(ops.REMOVE_CALLER, q.RemoveCaller(name=name))

    async def people(self) -> list[Person]:
        return await self.call(ops.PEOPLE, q.ListPeople())

    async def save_person(
        self,
        name: str,
        *,
        roles: Sequence[str] | None = None,
        blocked: bool | None = None,
        scopes: Sequence[str] | None = None,
    ) -> Person:
        """Add a person, or change one. What is None stays."""
        return await self.call(
            ops.SAVE_PERSON,
            q.SavePerson(name=name, roles=_as_given(roles), blocked=blocked, scopes=_as_given(scopes)),
        )

    async def remove_person(self, name: str) -> None:
        await self.call(ops.REMOVE_PERSON, q.RemovePerson(name=name))

    async def schedules(self) -> list[Schedule]:
        return await self.call(schedules.SCHEDULES, schedules.ListSchedules())

    async def save_schedule(
        self,
        name: str,
        workflow: str,
        cron: str,
        *,
        timezone: str = "UTC",
        input: Json = None,
        overlap: Overlap | str = Overlap.SKIP,
        catch_up: CatchUp | str = CatchUp.LAST,
    ) -> Schedule:
        """Add a schedule for a published workflow, or replace one. `input` is a template that sees `due`."""
        request = schedules.SaveSchedule(
            name=name,
            workflow=workflow,
            cron=cron,
            timezone=timezone,
            input=input,
            overlap=_as_given(overlap),
            catch_up=_as_given(catch_up),
        )
        return await self.call(schedules.SAVE_SCHEDULE, request)

    async def remove_schedule(self, name: str) -> None:
        await self.call(schedules.REMOVE_SCHEDULE, schedules.RemoveSchedule(name=name))

    async def sign_in_link(self, name: str, *, seconds: int = q.LINK_SECONDS) -> SignInLink:
        return await self.call(ops.SIGN_IN_LINK, q.MakeSignInLink(name=name, seconds=seconds))

    async def me(self) -> Me:
        return await self.call(ops.ME, q.GetMe())

    async def approvals(self, *, limit: int = 50, cursor: str | None = None) -> Approvals:
        """Those on which the person whom the client is `acting_for` may vote now."""
        return await self.call(ops.APPROVALS, q.ListApprovals(limit=limit, cursor=cursor))

    async def redeem_presence(self, code: str) -> PresenceKey:
        """Use the key with `acting_for(Proof.presence(key))`."""
        return await self.call(ops.REDEEM_PRESENCE, q.RedeemPresence(code=code))

    async def presence_status(self, key: str) -> Presence:
        """Raises `ProofExpired` for a key that was withdrawn or has run out."""
        return await self.call(ops.PRESENCE_STATUS, q.GetPresence(key=key))

    async def remotes(self) -> list[Remote]:
        return await self.call(REMOTES, ListRemotes())

    async def save_remote(self, name: str, **settings: Unpack[RemoteChanges]) -> Saved:
        """Add a remote or change one, and shake hands with it. What is left out stays."""
        return await self.call(SAVE_REMOTE, q.parse(SaveRemote, {"name": name, **settings}))

    async def remove_remote(self, name: str) -> None:
        await self.call(REMOVE_REMOTE, RemoveRemote(name=name))

    async def _vote(
        self,
        run: str,
        person: Voter,
        vote: Literal["approved", "rejected"],
        node: str | None,
        comment: str,
        answers: Json,
    ) -> None:
        request = q.Vote(run=run, vote=vote, node=node, comment=comment, answers=answers)
        if isinstance(person, Identity):
            q.checked(request)
            ballot = await self.call(ops.BALLOT, q.GetBallot(run=run, node=node))
            signed = signed_vote(ballot, person, vote, comment, answers)
            await self.call(ops.VOTE, q.Vote(run=run, vote=vote, signed=signed))
        else:
            await self.acting_for(person).call(ops.VOTE, request)


def _as_given(value: object) -> Any:
    """Text where a request has an enum, or a list where it has a tuple: `call` checks and converts it."""
    return cast(Any, value)
