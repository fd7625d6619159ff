"""What a migration keeps and refuses, on the core. Each run must also verify and survive snapshots."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import Verdict
from cellmesh.coordinator.core.migration.report import Forbidden
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import EffectRequest
from cellmesh.coordinator.plans import plans_for
from cellmesh.dsl.values import decode, encode
from cellmesh.executors.machine import Fault, Result, failure
from cellmesh.journal.records import Kind, Record, path_text
from tests.support.plays import KEYS, ORDER, REFUND, Play, awaiting_votes, document, person, redacted
from tests.support.saved_states import check_saved_states

DAY = 86_400_000


def flow(nodes, edges="", metadata=""):
    """`edges` are such as `a>b a>c:error`."""
    links = (
        each.replace(">", ", to: ").replace(":e", ", case: e").replace(":t", ", case: t")
        for each in edges.split()
    )
    text = ", ".join(f"{{from: {each}}}" for each in links)
    return f"cellmesh: 1\nmetadata: {{name: flow, {metadata}}}\nnodes: {{{nodes}}}\nedges: [{text}]"


def skill(name, more=""):
    return f"{name}: {{type: skill, skill: {name}, {more}}}"


def edited(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


WAIT = "wait: {type: inbox, link: true}"
CHAIN = flow(f"{skill('a')}, {WAIT}, {skill('z')}", "a>wait wait>z")
MONTHLY = """
cellmesh: 1
metadata: {name: monthly, output: "${{ nodes.life.state }}"}
nodes:
  life:
    type: climb
    state: {month: 1}
    max_iterations: 4
    until: state.month > 3
    body:
      output: {month: "${{ state.month + 1 }}"}
      nodes:
        charge: {type: skill, skill: charge, input: {month: "${{ state.month }}", cents: 10}}
        wait: {type: inbox, link: true}
      edges:
        - {from: charge, to: wait}
"""


class Story(Play):
    """Its effects answer with their arguments, but for those in `failing` and `unplaced`."""

    def __init__(self, text, input=None, failing=None, unplaced=(), **options):
        self.calls, self.failing, self.unplaced = [], dict(failing or {}), unplaced
        super().__init__(text, input, **options)
        self.settle()

    def settle(self):
        while work := next((each for each in self.core.requests() if self._is_due(each)), None):
            cell, arguments = self.coordinator.name, decode(work.arguments)
            self.calls.append((work.effect.name, arguments))
            self.apply(Record(Kind.EXECUTING, self.now, work.path, work.attempt, cell=cell))
            result = self.failing.get(work.effect.name) or Result(arguments)
            self.apply(closing(result, self.now, work.path, work.attempt, cell))
        return self

    def _is_due(self, request):
        return (
            isinstance(request, EffectRequest)
            and not request.placed
            and request.effect.name not in self.unplaced
        )

    @property
    def names(self):
        return " ".join(name for name, _ in self.calls)

    def at(self, node):
        return next(each for each in self.core.requests() if each.path[-1][0] == node)

    def answer(self, kind, node, outcome=None, payload=None):
        step = self.at(node)
        return self.apply(
            Record(kind, self.now, step.path, step.attempt, outcome, payload=encode(payload))
        ).settle()

    def signal(self, node="wait", payload=None, outcome=None):
        return self.answer(Kind.MESSAGE, node, outcome, payload)

    def retry(self, node):
        return self.answer(Kind.OPERATOR, node, "retry")

    def wake(self):
        self.now = (timer := self.core.first_timer()).deadline
        return self.apply(timer.record(self.now)).settle()

    def to(self, text):
        return self.migrate(text).settle()

    def ended(self, status="completed"):
        assert self.core.verdict == status and self.core.ending, self.core.ending
        assert (report := self.verdict()).verdict is Verdict.COMPLETE, report.problem
        assert (report := redacted(self)).verdict is Verdict.REDACTED, report.problem
        check_saved_states(
            SimpleNamespace(trust=KEYS.trust, plans=plans_for(KEYS.trust.levels)), self.journal
        )
        return self.core.ending.output


def refusal(play, text):
    saved = play.core.save()
    with pytest.raises(Forbidden) as refused:
        play.migrate(text)
    assert play.core.save() == saved
    return str(refused.value)


def test_a_loop_goes_on_with_its_state_and_new_nodes_run_where_the_run_has_yet_to_come():
    play = Story(MONTHLY).signal()
    added = f"      nodes:\n        {skill('price')}\n        {skill('receipt')}\n        {skill('thank')}\n"
    links = ("price", "charge"), ("charge", "receipt"), ("wait", "thank")
    edges = "".join(f"        - {{from: {source}, to: {target}}}\n" for source, target in links)
    play.to(edited(MONTHLY, "cents: 10", "cents: 1000", "      nodes:\n", added) + edges)
    assert set(play.core.migration_changes) == {
        "'life' goes on with its state",
        "'life/wait' waits on, and keeps its queued messages",
        "'life/price' is passed over in this pass, since the run is past it",
        "'life/receipt' starts now",
    }
    assert play.signal().signal().ended() == {"month": 4}
    assert play.names == "charge charge receipt thank price charge receipt thank"
    assert [tuple(given.values()) for name, given in play.calls if name == "charge"] == [
        (1, 10),
        (2, 10),
        (3, 1000),
    ]


def test_a_step_that_was_removed_and_put_back_stays_done():
    play = Story(flow(f"{skill('a')}, {WAIT}")).to(flow(WAIT)).to(flow(f"{skill('a')}, {WAIT}"))
    play.signal().ended()
    assert play.names == "a"


def test_a_renamed_step_is_not_done_again():
    renamed = edited(MONTHLY, "charge: {", "bill: {", "from: charge", "from: bill")
    play = Story(MONTHLY)
    assert "'life/bill' would do again what 'charge' has done" in refusal(
        play, edited(renamed, "from: bill, to: wait", "from: wait, to: bill")
    )
    play.to(renamed).signal().signal().signal().ended()
    assert [given["month"] for _, given in play.calls] == [1, 2, 3]


def test_deadlines_stay_and_timeouts_come_and_go():
    old = flow(
        f"{skill('a', 'delay: 30d')}, w: {{type: inbox, link: true, timeout: 9d}}, {WAIT}, "
        "x: {type: inbox, link: true, timeout: 1d, remind: {after: 1h, do: {type: skill, skill: nag}}}",
        metadata="timeout: 40d",
    )
    play = Story(old)
    began, play.now = play.now, play.now + 1000
    new = flow(
        f"{skill('a', 'delay: 1d')}, w: {{type: inbox, link: true, timeout: 2d}}, "
        "wait: {type: inbox, link: true, timeout: 5d}, x: {type: inbox, link: true}",
        metadata="timeout: 50d",
    )
    assert "has passed" in refusal(play, edited(new, "50d", "1s"))
    deadlines = {path_text(timer.path): timer.deadline - began for timer in play.to(new).core.timers()}
    assert deadlines == {"a": 30 * DAY, "w": 9 * DAY, "wait": 5 * DAY + 1000, "": 50 * DAY}
    play.signal("w").signal("x").signal().wake().ended()


def test_votes_are_kept():
    play = awaiting_votes().vote(person("treasurer"))
    play.migrate(edited(REFUND, "skill: pay", "skill: transfer", "Refund of", "Repay"))
    play.vote(person("controller"))
    assert next(play.core.requests()).effect.name == "transfer"
    assert play.work("pay").verdict().verdict is Verdict.COMPLETE


def test_an_open_link_takes_the_new_outcomes_and_match():
    old = flow(
        f"{skill('a', 'input: {n: 7}')}, wait: {{type: inbox, link: true, outcomes: [go], match: 'false'}}",
        "a>wait",
    )
    play = Story(old).to(edited(old, "[go]", "[go, stop]", "'false'", "message == nodes.a.n"))
    assert play.at("wait").shown["outcomes"] == ["go", "stop"]
    assert play.signal(payload=7, outcome="stop").ended() == {"wait": 7}


def test_an_open_body_sees_what_the_new_document_reads_from_outside_it():
    old = edited(
        MONTHLY,
        "nodes:\n  life",
        f"edges: [{{from: plan, to: life}}]\nnodes:\n  {skill('plan', 'input: {step: 5}')}\n  life",
    )
    inputs = "inputs: {properties: {bonus: {default: 10}}}, output"
    play = Story(old).to(
        edited(
            old, "month + 1", "month + nodes.plan.step + input.bonus", "monthly, output", f"monthly, {inputs}"
        )
    )
    assert play.signal().ended() == {"month": 16}


def test_a_loop_takes_its_new_limits():
    old = edited(MONTHLY, "max_iterations: 4", "max_iterations: 2")
    play = Story(old).signal()
    assert "past its new `max_iterations`" in refusal(play, edited(old, "iterations: 2", "iterations: 1"))
    assert play.to(MONTHLY).signal().signal().ended() == {"month": 4}


@pytest.mark.parametrize(("fault", "cents"), [(Fault.REJECTED, 1000), (Fault.UNCERTAIN, 10)])
@pytest.mark.parametrize("held", ["charge", "life"])
def test_a_retry_has_the_new_arguments_unless_the_step_may_have_acted(held, fault, cents):
    old = edited(
        MONTHLY,
        *{
            "life": ("type: climb", "type: climb\n    on_failure: hold"),
            "charge": ("skill: charge", "skill: charge, on_failure: hold"),
        }[held],
    )
    play = Story(old)
    play.failing["charge"] = Result(None, "error", fault, "no")
    play.signal().failing.clear()
    new = edited(
        old, "cents: 10", "cents: 1000", "      nodes:\n", f"      nodes:\n        {skill('receipt')}\n"
    )
    play.to(new + "        - {from: charge, to: receipt}\n").retry(held).signal().signal().ended()
    assert [tuple(given.values()) for name, given in play.calls if name == "charge"] == [
        (1, 10),
        (2, 10),
        (2, cents),
        (3, 1000),
    ]
    assert play.names.count("receipt") == 2


def test_a_step_that_no_cell_could_take_becomes_the_new_one():
    play = Story(flow("a: {type: skill, skill: typo}"), unplaced=["typo"])
    assert play.to(flow(skill("a", "input: {n: 1}"))).ended() == {"a": {"n": 1}}


def test_a_running_attempt_ends_as_it_began():
    old = flow(skill("a", "input: {n: 1}, retry: {attempts: 2}"))
    play = Story(old, unplaced=["a"])
    play.apply(play.placing("a"))
    assert "cannot become another skill" in refusal(play, edited(old, "skill: a", "skill: b"))
    play.to(edited(old, "n: 1", "n: 2")).unplaced = ()
    play.apply(closing(Result(None, "error", Fault.TRANSIENT, "no"), play.now, play.at("a").path, 1, "east"))
    assert play.wake().ended() == {"a": {"n": 2}}


@pytest.mark.parametrize(
    ("undo", "calls"),
    [
        ("compensate: {type: skill, skill: mended}", "a mended"),
        ("", "a undo"),
        ("compensate: {type: skill, skill: mended, input: {n: '${{ vars.later }}'}}", "a undo"),
    ],
)
def test_a_pending_compensation_follows_the_new_document_where_it_can(undo, calls):
    play = Story(flow(f"{skill('a', 'compensate: {type: skill, skill: undo}')}, {WAIT}", "a>wait"))
    play.to(flow(f"{skill('a', undo)}, {WAIT}", "a>wait")).apply(
        Record(Kind.CANCEL, play.now)
    ).settle().ended("cancelled")
    assert play.names == calls


def test_a_held_compensation_is_mended_and_a_new_finally_runs():
    old = flow(f"{skill('a', 'compensate: {type: skill, skill: undo}')}, {skill('b')}", "a>b")
    play = Story(old, failing={"b": failure("no"), "undo": failure("no")})
    play.to(
        edited(old, "undo", "mended", "name: flow,", f"name: flow, finally: {{nodes: {{{skill('alert')}}}}}")
    )
    play.retry("compensate").ended("failed")
    assert play.names == "a b undo mended alert"


def test_a_branch_that_was_skipped_is_decided_again():
    old = flow(
        f"if: {{type: conditional, if: 'true'}}, {skill('b')}, {WAIT}",
        "if>wait:true if>b:false".replace(":false", ",case:@"),
    )
    old = edited(old, ",case:@", ", case: false")
    play = Story(old).to(edited(old, "case: false", "case: true"))
    play.signal().ended()
    assert play.names == "b"


GATE = "g: {type: gate, effects: {all: 0.5}}"
ASK = "ask: {type: human_approval, approvers: [ann, bob], quorum: 2}"
GUARDED = flow(f"{WAIT}, {ASK}, {skill('pay')}", "wait>ask ask>pay")
SECRET = flow(
    f"{skill('a', 'placement: {clearance: secret}, set: {v: 1}')}, {WAIT}, "
    f"{skill('z', 'placement: {topology: {region: eu}}')}",
    "a>wait wait>z",
)
HANDLED = flow(f"{skill('bad')}, {WAIT}, {skill('alert')}", "bad>alert:error wait>alert")


def reading(what):
    return edited(CHAIN, "skill: z, ", f"skill: z, input: {{n: '${{{{ {what} }}}}'}}")


def looping(*pairs):
    return MONTHLY, edited(MONTHLY, *pairs)


FORBIDDEN = {
    "'wait' is open, and has no counterpart": (CHAIN, CHAIN.replace("wait", "pause")),
    "of the type inbox": (CHAIN, edited(CHAIN, WAIT, skill("wait"))),
    "its `link` cannot change": (CHAIN, edited(CHAIN, "link: true", "agent: desk")),
    "has run as a skill": (CHAIN, edited(CHAIN, skill("a"), "a: {type: parallel}")),
    "would now have to wait for 'z'": (CHAIN, flow(f"{skill('a')}, {WAIT}, {skill('z')}", "a>z z>wait")),
    "would not have led the run there": (CHAIN, edited(CHAIN, "to: wait", "to: wait, case: error")),
    "reads input.x,": (CHAIN, reading("input.x")),
    "reads vars.x,": (CHAIN, reading("vars.x")),
    "reads nodes.a.x,": (CHAIN, reading("nodes.a.x.y")),
    "reads nodes.new,": (
        CHAIN,
        edited(
            reading("nodes.new"),
            "nodes: {",
            f"nodes: {{{skill('new')}, ",
            "edges: [",
            "edges: [{from: new, to: wait}, ",
        ),
    ),
    "'life' reads state.plan,": looping("month + 1", "month + state.plan"),
    "'life/charge' reads state.plan,": looping("cents: 10", "cents: '${{ state.plan }}'"),
    "'finally/f' reads input.x,": (
        CHAIN,
        edited(
            CHAIN,
            "name: flow,",
            "name: flow, finally: {nodes: {f: {type: skill, skill: f, input: '${{ input.x }}'}}}",
        ),
    ),
    "does not fit the new `inputs`": (
        CHAIN,
        edited(CHAIN, "name: flow,", "name: flow, inputs: {required: [x]}"),
    ),
    "has not kept the results": looping("type: climb", "type: climb\n    retry: {attempts: 2}"),
    "its handler 'alert' has yet to run": (HANDLED, edited(HANDLED, ", case: error", "")),
    "the run needs the clearance 'secret'": (SECRET, edited(SECRET, "clearance: secret", "")),
    "'z' would no longer need the topology region=eu": (
        SECRET,
        edited(SECRET, "region: eu", "region: [eu, us]"),
    ),
    "'y', in place of 'z', would": (
        SECRET,
        edited(SECRET, "z: {", "y: {", "to: z", "to: y", "topology: {region: eu}", ""),
    ),
    "the variable 'v' would": (SECRET, edited(SECRET, ", set: {v: 1}", "")),
    "is encrypted to a lower one": (CHAIN, SECRET),
    "must keep it, as a human_approval": (GUARDED, flow(f"{WAIT}, {skill('pay')}", "wait>pay")),
    "its `quorum` may only": (GUARDED, edited(GUARDED, "quorum: 2", "quorum: 1")),
    "its `approvers` may only": (GUARDED, edited(GUARDED, "bob", "eve")),
    "its `effects` may only": (
        flow(f"{WAIT}, {GATE}", "wait>g"),
        flow(f"{WAIT}, {GATE.replace('0.5', '1')}", "wait>g"),
    ),
    "its `floor` may only": (
        edited(MONTHLY, "    body:", "    gate: {effects: {all: 0.5}, floor: 0}\n    body:"),
        edited(MONTHLY, "    body:", "    gate: {effects: {all: 0.5}}\n    body:"),
    ),
    "'pay' could run before": (GUARDED, edited(GUARDED, "from: ask", "from: wait")),
    ": 'pay' could run before it": (GUARDED, edited(GUARDED, "to: pay", "to: pay, case: timeout")),
    "'pay2' could run before": (
        GUARDED,
        edited(GUARDED, "pay: {", "pay2: {", "from: ask, to: pay", "from: wait, to: pay2"),
    ),
    "'g' would be bypassed, since the run is past it": (
        CHAIN,
        flow(f"{skill('a')}, {GATE}, {WAIT}", "a>g g>wait"),
    ),
}


@pytest.mark.parametrize("reason", FORBIDDEN)
def test_a_forbidden_migration_is_refused_and_a_signed_one_is_invalid(reason):
    old, new = FORBIDDEN[reason]
    play = Story(old, failing={"bad": failure("no")})
    assert reason in refusal(play, new)
    seq = play.forge(play.migration(new))
    report = play.verdict()
    assert (report.verdict, report.problem.seq, report.problem.rule) == (Verdict.INVALID, seq, "migration")
    if any(words in reason for words in ("may only", "could run", "no longer need", "must keep")):
        assert redacted(play).problem.rule == "migration"


@pytest.mark.parametrize(
    "new",
    [
        reading("input.?x.orValue(1)"),
        reading("has(vars.x) ? vars.x : 0"),
        reading('"x" in input ? input.x : nodes.wait.anything'),
        edited(reading("vars.x"), "link: true", "link: true, set: {x: 1}"),
    ],
)
def test_a_read_that_is_guarded_or_still_to_be_given_is_allowed(new):
    Story(CHAIN).to(new).signal(payload={"anything": 1}).ended()


@pytest.mark.parametrize(
    ("pairs", "reason"),
    [
        (("amount > 500", "amount > 5000"), "'large' would decide in another way"),
        (("edges:", "edges:\n  - {from: assess, to: cleared}"), "'pay' could run before"),
        (("{from: cleared, to: pay}", "{from: fair, to: pay}"), "'pay' could run before"),
        (("    two_person: true\n", ""), "`two_person` may only"),
    ],
)
def test_an_approval_on_a_branch_is_not_led_around(pairs, reason):
    assert reason in refusal(Play(REFUND, ORDER), edited(REFUND, *pairs))


def test_a_control_may_become_stricter_and_one_that_has_passed_may_go():
    Story(GUARDED).to(edited(GUARDED, "quorum: 2", "quorum: 2, two_person: true, title: Pay"))
    Story(flow(f"{GATE}, {WAIT}", "g>wait")).to(flow(WAIT)).signal().ended()


def test_an_approval_that_was_skipped_cannot_become_one_that_the_run_needed():
    old = edited(REFUND, "edges:", f"  {WAIT}\nedges:\n  - {{from: wait, to: pay}}")
    play = Play(old, ORDER | {"amount": 5}).work("assess", {"customer": "c"})
    always = edited(old, "{from: large, to: sign_off, case: true}", "{from: fair, to: sign_off}")
    assert "'sign_off' would be bypassed, since the run is past it" in refusal(play, always)


def test_a_migration_that_does_not_pin_what_it_names_is_invalid():
    play = Story(CHAIN)
    play.forge(replace(play.migration(reading("1")), objects=(document(CHAIN).source,)))
    assert play.verdict().problem.rule == "migration"


def test_a_run_of_format_1_follows_the_new_rules_from_its_migration():
    old = flow(
        f"{skill('a', 'input: {n: X}')}, {WAIT}, {skill('z', 'input: {n: X}')}", "a>wait wait>z"
    ).replace("X", "'${{ input.n / 2 }}'")
    play = Story(old, {"n": 7}, format=1).to(edited(old, "name: flow", "name: fixed"))
    assert "the run follows the rules of format 2 from here on" in play.core.migration_changes
    play.signal().ended()
    assert play.calls == [("a", {"n": 3}), ("z", {"n": 3.5})]
