"""The table of operations. Routes, scopes, the OpenAPI document and the HTTP client all follow from it.

To add one: define its request, make an `Operation` here or in a module of your own, register a handler with
`cell.service.calls.handles`, and give it a row in the access test. `Client.call` performs any of them.
"""

import re
from dataclasses import dataclass
from enum import StrEnum
from types import NoneType
from typing import Any, Generic, TypeVar

from cellmesh.cell.client import inspection as i
from cellmesh.cell.client import requests as q
from cellmesh.cell.client import views as a
from cellmesh.cell.client.views import Scope
from cellmesh.dsl.values import Json

Q = TypeVar("Q", bound=q.Request)
A = TypeVar("A")

TOKEN_PATH = "/oauth/token"
PERSON_HEADER = "Cellmesh-Person"
"""`SCHEME VALUE`, the value percent-encoded."""
EXPIRES_HEADER = "Cellmesh-Person-Expires-In"
"""In the answer to a call with a presence key: the seconds that the key has left."""


class Media(StrEnum):
    JSON = "application/json"
    BYTES = "application/octet-stream"
    LINES = "application/x-ndjson"
    EVENTS = "text/event-stream"


OPERATIONS: dict[str, "Operation[Any, Any]"] = {}


@dataclass(frozen=True, eq=False)
class Operation(Generic[Q, A]):
    """Making one enters it in `OPERATIONS`. Fields that the path does not name go in the query or body."""

    name: str
    scope: Scope
    method: str
    path: str
    request: type[Q]
    answer: type[A]
    media: Media = Media.JSON
    lingers: bool = False
    """It may stay open for long, so its caller is counted and checked again."""

    def __post_init__(self) -> None:
        if OPERATIONS.setdefault(self.name, self) is not self:
            raise ValueError(f"there are two operations named {self.name!r}")

    @property
    def in_path(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.path)

    @property
    def has_body(self) -> bool:
        return self.method not in ("GET", "DELETE")


class Stream(Operation[Q, A]):
    """An operation that answers with many values."""


_READ, _DRIVE, _ADMIN = Scope.READ, Scope.DRIVE, Scope.ADMIN
_RUN, _CALLER = "/v1/runs/{run}", "/v1/callers/{name}"

GET = Operation("get", _READ, "GET", _RUN, q.GetRun, a.Run)
RUNS = Operation("runs", _READ, "GET", "/v1/runs", q.ListRuns, a.Page)
WAIT = Operation("wait", _READ, "GET", f"{_RUN}/wait", q.Wait, a.Run, lingers=True)
FOLLOW = Stream("follow", _READ, "GET", f"{_RUN}/events", q.Follow, a.Event, Media.EVENTS, lingers=True)
VARIABLES = Operation("variables", _READ, "GET", f"{_RUN}/variables", q.GetVariables, dict[str, Json])
JOURNAL = Stream("journal", _READ, "GET", f"{_RUN}/journal", q.GetJournal, a.Entry, Media.LINES)
EXPORT = Operation("export", _READ, "GET", f"{_RUN}/bundle", q.Export, bytes, Media.BYTES)
GRAPH = Operation("graph", _READ, "GET", f"{_RUN}/graph", i.GetGraph, i.RunGraph)
PAYLOADS = Operation("payloads", _READ, "GET", f"{_RUN}/payloads", i.GetPayloads, list[i.Payload])
VERIFY = Operation("verify", _READ, "GET", f"{_RUN}/verdict", i.Verify, i.Verification)
INCIDENTS = Operation("incidents", _READ, "GET", "/v1/incidents", q.ListIncidents, a.Page)
DEFINITIONS = Operation("definitions", _READ, "GET", "/v1/workflows", q.ListDefinitions, list[a.Definition])
ME = Operation("me", _READ, "GET", "/v1/me", q.GetMe, a.Me)
APPROVALS = Operation("approvals", _READ, "GET", "/v1/approvals", q.ListApprovals, a.Approvals)
REDEEM_PRESENCE = Operation(
    "redeem_presence", _READ, "POST", "/v1/presence/redeem", q.RedeemPresence, a.PresenceKey
)
PRESENCE_STATUS = Operation(
    "presence_status", _READ, "POST", "/v1/presence/status", q.GetPresence, a.Presence
)

START = Operation("start", _DRIVE, "POST", "/v1/runs", q.Start, a.Run)
CANCEL = Operation("cancel", _DRIVE, "POST", f"{_RUN}/cancel", q.Cancel, a.Run)
SET_VARIABLE = Operation("set_variable", _DRIVE, "POST", f"{_RUN}/variables", q.SetVariable, NoneType)
SIGNAL = Operation("signal", _DRIVE, "POST", f"{_RUN}/signals", q.Signal, NoneType)
BALLOT = Operation("ballot", _DRIVE, "GET", f"{_RUN}/ballot", q.GetBallot, a.Ballot)
VOTE = Operation("vote", _DRIVE, "POST", f"{_RUN}/votes", q.Vote, NoneType)
VIEW_STEP = Operation("view_step", _DRIVE, "POST", "/v1/steps/view", q.ViewStep, a.StepView)
ACCESS_STEP = Operation("access_step", _DRIVE, "POST", "/v1/steps/access", q.AccessStep, a.Answer)
RESUME_STEP = Operation("resume_step", _DRIVE, "POST", "/v1/steps/resume", q.ResumeStep, a.Answer)
SEND = Operation("send", _DRIVE, "POST", "/v1/messages", q.Send, a.Sent)

RESOLVE = Operation("resolve", _ADMIN, "POST", f"{_RUN}/resolve", q.Resolve, NoneType)
PAUSE = Operation("pause", _ADMIN, "POST", f"{_RUN}/pause", q.Pause, a.Run)
RERUN = Operation("rerun", _ADMIN, "POST", f"{_RUN}/rerun", q.Rerun, a.Run)
RELEASE = Operation("resume", _ADMIN, "POST", f"{_RUN}/resume", q.Release, a.Run)
EXPLAIN = Operation("explain", _ADMIN, "GET", f"{_RUN}/placement", i.Explain, list[i.Ruling])
EXPLAIN_DOCUMENT = Operation(
    "explain_document", _ADMIN, "POST", "/v1/placement", i.ExplainDocument, list[i.Ruling]
)
CELLS = Operation("cells", _ADMIN, "GET", "/v1/cells", i.ListCells, list[i.LiveCell])
PUBLISH = Operation("publish", _ADMIN, "POST", "/v1/workflows", q.Publish, a.Definition)
SOURCES = Operation("sources", _ADMIN, "GET", "/v1/workflows/sources", q.GetSources, list[str])
PUBLISH_CONTRACT = Operation("publish_contract", _ADMIN, "POST", "/v1/contracts", q.PublishContract, NoneType)
CONTRACT = Operation("contract", _ADMIN, "GET", "/v1/contracts", q.GetContract, dict[str, Json])
CALLERS = Operation("callers", _ADMIN, "GET", "/v1/callers", q.ListCallers, list[a.Caller])
ADD_CALLER = Operation("add_caller", _ADMIN, "POST", "/v1/callers", q.AddCaller, a.Credentials)
CHANGE_CALLER = Operation("change_caller", _ADMIN, "PATCH", _CALLER, q.ChangeCaller, a.Caller)
ROTATE_SECRET = Operation("rotate_secret", _ADMIN, "POST", f"{_CALLER}/secret", q.RotateSecret, a.Credentials)
REMOVE_CALLER = Operation("remove_caller", _ADMIN, "DELETE", _CALLER, q.RemoveCaller, NoneType)
PEOPLE = Operation("people", _ADMIN, "GET", "/v1/people", q.ListPeople, list[a.Person])
SAVE_PERSON = Operation("save_person", _ADMIN, "POST", "/v1/people", q.SavePerson, a.Person)
REMOVE_PERSON = Operation("remove_person", _ADMIN, "DELETE", "/v1/people", q.RemovePerson, NoneType)
SIGN_IN_LINK = Operation("sign_in_link", _ADMIN, "POST", "/v1/people/links", q.MakeSignInLink, a.SignInLink)

PERSONAL = frozenset(
    each.name
    for group in (
        (ME, APPROVALS, BALLOT, VOTE),
        (GET, RUNS, WAIT, FOLLOW, VARIABLES, JOURNAL, EXPORT, GRAPH, PAYLOADS, VERIFY),
    )
    for each in group
)
"""A person who is signed in needs no scope for these, on their own runs and approvals."""
