"""Agents played on the core, one step at a time, with real keys."""

import json
from types import SimpleNamespace

from cellmesh.coordinator.audit.replay import Verdict
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import EffectRequest
from cellmesh.coordinator.plans import plans_for
from cellmesh.dsl.load import load_data
from cellmesh.dsl.values import decode, encode
from cellmesh.executors.machine import Result
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.records import Kind, Record, path_text
from tests.support.plays import KEYS, Play, redacted
from tests.support.saved_states import check_saved_states

ASK = {"type": "agent", "model": "small", "prompt": "Help"}


def loaded(document, *published):
    known = {each["metadata"]["name"]: load_data(each, NODE_TYPES) for each in published}
    return load_data(document, NODE_TYPES, SimpleNamespace(workflow=known.get))


class Dialogue(Play):
    """Descriptions are given at once. Steps are named by their paths as text."""

    def __init__(self, document, input=None, published=(), **options):
        super().__init__(loaded(document, *published), input, **options)
        self._describe()

    @property
    def open(self):
        return {path_text(each.path): each for each in self.core.requests()}

    def arguments(self, step):
        return decode(self.open[step].arguments)

    def told(self, step):
        """The answers to calls that this turn of the model is given."""
        return [each["content"] for each in self.arguments(step)["messages"] if each["role"] == "tool"]

    def ends(self, step, result):
        work, cell = self.open[step], self.coordinator.name
        if work.placed is None:
            self.apply(Record(Kind.EXECUTING, self.now, work.path, work.attempt, cell=cell))
        result = result if isinstance(result, Result) else Result(result)
        return self.apply(closing(result, self.now, work.path, work.attempt, cell))._describe()

    def says(self, step, text="Done", *calls):
        """Each call is a name and its arguments."""
        calls = [
            {"id": f"c{n}", "name": name, "arguments": json.dumps(a)} for n, (name, a) in enumerate(calls)
        ]
        return self.ends(step, {"text": text, "calls": calls, "input_tokens": 10, "output_tokens": 5})

    def calls(self, step, *calls):
        return self.says(step, "", *calls)

    def votes(self, step, outcome="approved", voter="lead", comment=""):
        wait = self.open[step]
        detail = {"voter": voter, "roles": [], "shown": wait.detail.shown, "scheme": "presence"}
        payload = encode({"comment": comment})
        return self.apply(
            Record(Kind.VOTE, self.now, wait.path, wait.attempt, outcome, None, detail, payload)
        )

    def operator(self, step, action="retry"):
        held = self.open[step]
        record = Record(Kind.OPERATOR, self.now, held.path, held.attempt, action, payload=b"null")
        return self.apply(record)._describe()

    def wake(self):
        self.now = (timer := self.core.first_timer()).deadline
        return self.apply(timer.record(self.now))._describe()

    def to(self, document, *published):
        record = self.core.migration(loaded(document, *published), self.now, {}, published=False)
        return self.apply(record)._describe()

    def ended(self, status="completed"):
        """It must verify, whole and redacted, and go on from a snapshot at any point."""
        assert self.core.verdict == status and self.core.ending, (self.core.ending, self.open)
        assert (report := self.verdict()).verdict is Verdict.COMPLETE, report.problem
        assert (report := redacted(self)).verdict is Verdict.REDACTED, report.problem
        storage = SimpleNamespace(trust=KEYS.trust, plans=plans_for(KEYS.trust.levels))
        check_saved_states(storage, self.journal)
        return self.core.ending.output

    def _describe(self):
        for name, each in self.open.items():
            if isinstance(each, EffectRequest) and each.effect.op == "describe":
                return self.ends(name, {"description": "", "parameters": {"type": "object"}})
        return self
