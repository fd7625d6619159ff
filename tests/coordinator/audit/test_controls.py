"""An auditor's own rules."""

import io
import json
import random
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.controls import names
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.audit.review import Period, Review
from cellmesh.coordinator.core.ids import run_id
from cellmesh.coordinator.core.origin import Rerun
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.requests import Action
from cellmesh.dsl.durations import DAY
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.load import load_file
from cellmesh.executors.machine import failure
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.admin import hash_of
from cellmesh.journal.attesters import ProvenTimes
from cellmesh.journal.ledger import admin_leaf, leaf, leaf_hash, removal_leaf
from cellmesh.journal.periods import Part, framed
from cellmesh.journal.records import Kind, Record
from tests.support.agents import ASK, Dialogue
from tests.support.exports import controls, export_of, judged, record, reviewed
from tests.support.journals import NOW, write_bundle
from tests.support.needs import ROOT
from tests.support.plays import (
    KEYS,
    ORDER,
    REFUND,
    VAULT,
    Play,
    at,
    awaiting_votes,
    document,
    person,
    refunded,
)
from tests.support.runs import write

TWO_PEOPLE = {
    "workflow": "refund",
    "when": "input.amount > 500",
    "require": "votes.filter(v, v.vote == 'approved' && v.proof == 'signature' && v.voter != initiator)"
    ".size() >= 2",
}
HOLDS = "cellmesh: 1\nmetadata: {name: pay}\nnodes:\n  pay: {type: skill, skill: pay, on_failure: hold}\n"
CODE = {"digest": "a" * 64, "version": "1.0", "release": "spring"}


def signed(**options):
    play = awaiting_votes(**options).vote(person("treasurer"), comment="Fine.").vote(person("controller"))
    return play.work("pay", {"paid": 900}, VAULT)


def small(**options):
    return Play(REFUND, ORDER | {"amount": 9}, **options).work("assess", {"customer": "c"}).work("pay")


def ended_with(play, detail):
    play.apply(play.placing("pay"))
    return play.apply(replace(play.report("pay"), detail=detail))


def held(**options):
    play = Play(HOLDS, **options)
    return play.apply(play.placing("pay")).apply(closing(failure("declined"), play.now, at("pay"), 1, "east"))


def supplied(play):
    return play.apply(
        Record(Kind.OPERATOR, play.now, at("pay"), 1, "supply", None, {"by": "ops"}, b'{"n":9}')
    )


def redacting(play, seqs):
    return write_bundle([play.journal.redacting(seqs)])


def test_a_breach_names_its_runs_and_no_other():
    plays = signed(run="good"), refunded(run="one-unsigned"), small(run="small"), held(run="another-workflow")
    found = reviewed(export_of(*(play.bundle() for play in plays)), TWO_PEOPLE)
    [control] = found.controls
    assert (found.verdict, control.held, control.unjudged) == ("breached", 1, [])
    assert [each.runs for each in control.breaches] == [["one-unsigned"]]


@pytest.mark.parametrize(
    "rule",
    [
        "[status, initiator, input.order, output.pay.paid] == ['completed', 'clerk', 'A-7', 900]",
        "[run.id, run.workflow, run.tenant, run.label] == ['run-1', 'refund', 'default', 'x']",
        "run.ended - run.started == duration('20m2s') && !run.test && run.parent == null",
        "votes.map(v, [v.voter, v.node, v.roles, v.comment])[0] == ['treasurer', 'sign_off', ['finance'],"
        " 'Fine.'] && votes[0].time < votes[1].time",
        "steps.map(s, s.type) == ['skill', 'gate', 'conditional', 'human_approval', 'join', 'skill']",
        "steps.map(s, s.cell) == ['east', null, null, null, null, 'vault']",
        "cel.bind(s, steps[5], [s.effect, s.outcome, s.source, s.topology.region, s.clearance] =="
        " ['skill:pay', 'ok', 'receipt', 'eu', 'secret'] && s.output.paid == 900 && s.input.to != '')",
        f"documents.map(d, d.digest) == ['{document(REFUND).digest.hex()}'] && actions == [] && admin == []",
    ],
)
def test_what_a_rule_reads(rule):
    bundle = signed(label="x").bundle()
    assert (judged(bundle, rule), judged(bundle, f"!({rule})")) == ("held", "breached: the rule is false")


def test_each_record_has_exactly_the_fields_that_rules_are_checked_against_and_the_docs_list():
    play = held(rerun=None)
    play.apply(Record(Kind.PAUSE, play.now)).apply(Record(Kind.RESUME, play.now))
    export = export_of(
        signed(run="a").bundle(), supplied(play).bundle(), records=[record("publish", "x", NOW)]
    )
    lists = {"[run]": names.Run, "documents": names.Document, "votes": names.Vote, "steps": names.Step}
    page = (ROOT / "docs/controls.md").read_text()
    for name, kind in (lists | {"actions": names.Action, "admin": names.Admin}).items():
        fields = list(kind.__annotations__)
        present = " && ".join(f"has(x.{field})" for field in fields)
        rule = {
            "when": f"{name}.size() > 0",
            "require": f"{name}.all(x, {present} && x.size() == {len(fields)})",
        }
        assert reviewed(export, rule).verdict == "complete", name
        assert [field for field in fields if f"`{field}`" not in page] == []
    assert set(Action) <= set(names.ActionName.__args__)


def test_operators_actions_and_every_document_that_a_run_followed():
    play = held()
    before = play.workflow.digest.hex()
    play.apply(Record(Kind.VARIABLE, play.now, detail={"caller": "desk"}, payload=b'{"limit":5}'))
    bundle = supplied(play.migrate(lax := HOLDS.replace("name: pay", "name: other"))).bundle()
    actions = (
        "[['set_variables', null, {'limit': 5}], ['migrate', 'admin', null], ['supply', 'ops', {'n': 9}]]"
    )
    assert judged(bundle, f"actions.map(a, [a.action, a.by, a.value]) == {actions}") == "held"
    after = document(lax).digest.hex()
    assert judged(bundle, workflow="pay", digests=before) == f"breached: the document {after} is not approved"
    assert judged(bundle, digests=[f"SHA256:{before.upper()}", after]) == "held"
    rerun = Play(HOLDS, rerun=Rerun("run-0"))
    rerun.apply(Record(Kind.SUBSTITUTES, rerun.now, detail={"by": "ops"}, payload=b'{"format":3}'))
    assert judged(rerun.bundle(), "actions[0].action == 'rerun' && run.rerun_of == 'run-0'") == "held"


def test_a_child_hides_nothing_from_a_control_on_its_parent(tmp_path):
    (tmp_path / "pay.yaml").write_text(HOLDS)
    outer = load_file(write(tmp_path, "nodes: {sub: {type: subgraph, workflow: pay.yaml}}"), NODE_TYPES)
    parent = Play(outer)
    child = parent.child("sub").migrate(HOLDS.replace("hold}", "hold, description: lax}"))
    child.apply(child.placing("pay")).apply(closing(failure("declined"), child.now, at("pay"), 1, "east"))
    bundle = parent.hear("sub", supplied(child)).bundle(child)
    assert judged(bundle, "actions.all(a, a.action != 'supply')", workflow="flow").startswith("breached")
    assert (
        judged(
            bundle,
            "steps.map(s, [s.node, s.run == run.id]) == [['sub', true], ['pay', false]]",
            workflow="flow",
        )
        == "held"
    )
    assert judged(bundle, workflow="flow", digests=outer.digest.hex()).count("is not approved") == 1


def test_approved_code():
    bundle = ended_with(Play(HOLDS), {"code": CODE}).bundle()
    assert [judged(bundle, code=name) for name in CODE.values()] == ["held"] * 3
    assert judged(bundle, "steps.all(s, s.code.release == 'spring')") == "held"
    assert judged(bundle, code=["b" * 64, "autumn"]).startswith("breached: the step 'pay' ran the code aaaa")
    unknown = "unjudged: no cell reported which code the step 'pay' ran"
    assert judged(ended_with(Play(HOLDS), None).bundle(), code="spring") == unknown
    lost = Play(HOLDS)
    lost.apply(lost.placing("pay"))
    lost.apply(
        replace(
            closing(failure("x"), NOW, at("pay"), 1, "east"), detail={"fault": "lost", "unreported": True}
        )
    )
    assert judged(lost.bundle(), code="spring") == unknown


@pytest.mark.parametrize(
    "rule",
    [
        "input.amount < 1000",
        "!has(input.harm) || input.harm < 1",
        "input.?amount.orValue(0) < 1000",
        "'harm' in input",
        "output != null",
        "run.label == null",
        "steps.all(s, s.?output.orValue(null) != 'x')",
        "steps.all(s, !has(s.input) || s.input != 'x')",
        "steps.all(s, 'output' in s)",
        "!votes.exists(v, v.comment == 'bribed')",
    ],
)
def test_a_rule_that_reads_what_is_redacted_is_not_judged(rule):
    play = signed()
    assert judged(play.bundle(), rule) == "held"
    assert judged(redacting(play, range(play.last + 1)), rule).startswith("unjudged")


def test_redaction_leaves_other_rules_to_be_judged():
    play = refunded()
    assert judged(redacting(play, [0]), **TWO_PEOPLE) == "unjudged: `when`: the input is redacted"
    assert judged(redacting(play, [0]), TWO_PEOPLE["require"]).startswith("breached")
    assert judged(redacting(play, [3]), "steps.exists(s, s.output.paid == 900)") == "held"
    assert judged(redacting(play, [0]), "input.amount < 5", digests="0" * 64).startswith("breached")


def test_no_redaction_turns_a_ruling_into_its_opposite():
    atoms = [
        "input.amount > 500", "has(input.order)", "input.?x.hasValue()", "output.?pay.paid.orValue(0) > 5",
        "run.label == 'x'", "votes.exists(v, v.comment == 'Fine.')", "votes.all(v, v.?answers.hasValue())",
        "steps.exists(s, s.output.?paid.orValue(0) == 900)", "steps.filter(s, has(s.input.to)).size() == 1",
        "steps.map(s, s.output).size() == 6", "steps.distinct().size() == 6", "initiator == 'clerk'",
    ]  # fmt: skip
    chance, play = random.Random(1), signed(label="x")

    def rule(depth):
        if not depth:
            return chance.choice(["", "!"]) + f"({chance.choice(atoms)})"
        return f"({rule(depth - 1)} {chance.choice(['&&', '||', '=='])} {rule(depth - 1)})"

    rules = [{"require": rule(chance.randrange(3)), "allow_unmatched": True} for _ in range(60)]
    whole, pairs = reviewed(export_of(play.bundle()), *rules).controls, set()
    for _ in range(8):
        hidden = redacting(play, chance.sample(range(play.last + 1), 8))
        found = reviewed(export_of(hidden), *rules).controls
        pairs |= {(one.result, other.result) for one, other in zip(whole, found, strict=True)}
    assert {("held", "held"), ("breached", "breached"), ("held", "unjudged")} <= pairs
    assert all(after in (before, "unjudged") for before, after in pairs)


def test_a_live_run_is_judged_on_what_it_has_done_and_breaches_no_rule_yet():
    waiting = awaiting_votes().bundle()
    assert judged(waiting, **TWO_PEOPLE) == "unjudged: the run has not ended, and so far the rule is false"
    assert "has no output" in judged(waiting, "output == null")
    assert judged(waiting, digests="0" * 64).startswith("breached")
    [control] = reviewed(export_of(waiting), {"require": "status == 'live' && run.ended == null"}).controls
    assert (control.result, control.held, control.live) == ("held", 1, 1)


def test_no_control_holds_for_a_run_that_is_invalid_changed_missing_or_removed():
    forged, ids = awaiting_votes(run="forged"), [run_id(NOW + n, bytes(10)) for n in range(3)]
    forged.forge(forged.ballot(person("clerk")))
    leaves = [leaf(run, kind, bytes(32)) for run in ("changed", *ids) for kind in (Kind.START, Kind.SEAL)]
    leaves += [removal_leaf(ids[1], NOW + DAY, "default", "refund", NOW + 9, None)]
    leaves += [removal_leaf(ids[2], NOW + DAY, "default", "other", NOW + 9, None)]
    export = export_of(forged.bundle(), signed(run="changed").bundle(), signed().bundle(), leaves=leaves)
    [control] = reviewed(export, TWO_PEOPLE).controls
    assert (control.result, control.held) == ("unjudged", 1)
    assert [each.runs for each in control.unjudged] == [["forged"], ["changed"], ids[:1], ids[1:2]]
    [later] = reviewed(export, TWO_PEOPLE, period=Period(NOW + 10)).controls
    assert ids[1] not in [run for each in later.unjudged for run in each.runs]
    assert reviewed(export_of(signed().bundle())[:-1], TWO_PEOPLE).controls[0].result == "unjudged"


def test_the_admin_records_of_a_runs_time():
    play = signed()
    records = [
        record("add_person", "early", NOW - DAY - 1),
        record("add_person", "treasurer", NOW - DAY, roles=["finance"]),
        record("add_person", "theirs", NOW, tenant="other"),
        record("enroll", "cell", NOW + 5, tenant=None),
        record("remove_person", "treasurer", play.now + DAY),
        record("remove_person", "late", play.now + DAY + 1),
    ]
    export = export_of(play.bundle(), records=records)
    rules = (
        {"require": "admin.map(a, a.subject) == ['treasurer', 'cell', 'treasurer']"},
        {"require": "admin[0].detail.roles == ['finance'] && admin[0].act == 'add_person'"},
        {"require": "admin.size() == 5", "admin_within": "2d"},
    )
    assert reviewed(export, *rules).verdict == "complete"
    never = {"require": "!admin.exists(a, a.act == 'remove_person')"}
    dropped = reviewed(export.replace(framed(Part.ADMIN, records[4]), b""), never)
    assert (dropped.verdict, dropped.controls[0].result) == ("invalid", "unjudged")
    upgraded = export_of(play.bundle(), records=[record("upgrade", "mesh", NOW - 5, tenant=None)])
    assert "before its upgrade" in reviewed(upgraded, never).controls[0].unjudged[0].reason
    for since, result in ((play.now + DAY, "unjudged"), (play.now + DAY + 1, "held")):
        restored = [record("recover", "store", NOW + 9 * DAY, tenant=None, since=since)]
        assert reviewed(export_of(play.bundle(), records=restored), never).controls[0].result == result


def test_a_tenants_export_cannot_clear_a_voter_whose_enrolment_it_withholds():
    enrolled = record("enroll", "controller", NOW, tenant=None)
    hidden, rule = admin_leaf(hash_of(enrolled)), {"require": "!admin.exists(a, a.act == 'enroll')"}
    for listed, result in ((["treasurer"], "unjudged"), (["treasurer", "controller"], "held")):
        export = export_of(
            signed().bundle(), records=[record("add_person", name, NOW) for name in listed], leaves=[hidden]
        ).replace(framed(Part.LEAF, hidden), framed(Part.WITHHELD, leaf_hash(hidden)))
        review = Review(Period(), controls([rule]))
        found = review.conclude(audit(io.BytesIO(export), KEYS.trust, None, observer=review, one_tenant=True))
        assert (found.audit.verdict, found.controls[0].result) == ("complete", result)


def test_a_run_is_of_every_period_in_which_it_was_under_way():
    play = signed()
    export = export_of(
        play.bundle(), awaiting_votes(run="live").bundle(), records=[record("publish", "x", NOW)]
    )
    periods = [(None, NOW), (None, NOW + 1), (NOW + 5, NOW + 6), (play.now, None), (play.now + 1, None)]
    found = [reviewed(export, period=Period(*each)) for each in periods]
    assert [(each.runs, len(each.admin)) for each in found] == [(0, 0), (2, 1), (2, 0), (2, 0), (1, 0)]


def test_a_backdated_run_is_of_the_period_in_which_it_provably_ended():
    rule = {"require": "run.ended_after == timestamp('2030-01-01T00:00:00Z') && run.ended_before == null"}
    proven = datetime(2030, 1, 1, tzinfo=UTC)
    rows = []
    review = Review(Period(NOW + DAY), controls([rule]), readers=[rows.append])
    report = verify(signed().bundle(), KEYS.trust, observer=review.entry)
    dated = replace(report.runs[0], ended=ProvenTimes(proven, None, True))
    review.bundle(replace(report, runs=(dated,)), set())
    [row] = rows
    assert (row.ended_after, row.breaches, row.unjudged) == (proven.timestamp() * 1000, {}, {})


@pytest.mark.parametrize(
    ("settings", "remark"),
    [
        ({"workflow": "refnud"}, "no run is of the workflow 'refnud' (did you mean 'refund'?)"),
        ({"workflow": ["refund", "rebate"]}, "no run is of the workflow 'rebate'"),
        ({"tenant": "shop"}, "no run is of the tenant 'shop'"),
        ({"when": "input.amount > 5000"}, "`when` is true of no run"),
        ({"require": "!has(input.overide)"}, "none of its runs has 'input.overide'"),
        ({"require": "output.pay.?piad.orValue(0) < 500"}, "none of its runs has 'output.pay.piad'"),
        ({"require": "!('fraud' in input)"}, "none of its runs has 'input.fraud'"),
        (
            {"require": "steps.all(s, s.node != 'pay' || !has(s.output.piad))"},
            "none of its runs has 'steps.output.piad'",
        ),
        (
            {"require": "steps.all(s, s.node != 'pay' || !has(s.input.ot))"},
            "none of its runs has 'steps.input.ot'",
        ),
        (
            {"require": "steps.all(s, s.cell == null || !has(s.topology.regoin))"},
            "none of its runs has 'steps.topology.regoin'",
        ),
        (
            {"require": "steps[3].output.votes.all(v, !has(v.votr))"},
            "none of its runs has 'steps.output.votes.*.votr'",
        ),
        ({"require": "steps.all(s, s.node != 'pya')"}, "no document of its runs has the node 'pya'"),
        (
            {"require": "steps.all(s, s.outcome != 'failed')"},
            "no step of its runs can have the outcome 'failed' "
            "(the usual are ok, error, timeout, refused, cancelled)",
        ),
        ({"require": "!('pay' in steps.map(s, s.effect))"}, "no document of its runs has the effect 'pay'"),
        (
            {"require": "votes.all(v, !('finanse' in v.roles))"},
            "nobody has had the role 'finanse' (did you mean 'finance'?)",
        ),
        ({"require": "votes.all(v, v.roles.all(r, r != 'temp'))"}, "nobody has had the role 'temp'"),
        ({"require": "votes.all(v, v.roles != ['temp'])"}, "nobody has had the role 'temp'"),
    ],
)
def test_a_control_that_matches_nothing_does_not_pass(settings, remark):
    bundle, settings = signed().bundle(), {"require": "true"} | settings
    assert judged(bundle, **settings) == f"unmatched: {remark}"
    assert reviewed(export_of(bundle), settings).verdict == "unjudged"
    assert judged(bundle, **settings, allow_unmatched=True) == f"held: {remark}"


def test_a_role_that_no_voter_has_is_known_from_the_admin_records():
    export = export_of(
        signed().bundle(), records=[record("add_person", "intern", NOW - 9 * DAY, roles=["temp"])]
    )
    for rule in ("votes.all(v, !('%s' in v.roles))", "admin.all(a, !('%s' in a.detail.?roles.orValue([])))"):
        found = reviewed(export, {"require": rule % "temp"}, {"require": rule % "tepm"})
        assert [control.result for control in found.controls] == ["held", "unmatched"]


def test_a_slip_in_answers_or_an_operators_value_counts_once_a_run_has_any():
    rule = "votes.all(v, v.answers == null || !has(v.answers.waiv)) && actions.all(a, !has(a.value.limt))"
    play = awaiting_votes()
    assert judged(play.bundle(), rule) == "held"
    play.apply(replace(play.ballot(person("treasurer"), signed=False), payload=b'{"answers":{"waive":true}}'))
    play.apply(Record(Kind.VARIABLE, play.now, payload=b'{"limit":5}'))
    assert judged(play.bundle(), rule) == (
        "unmatched: none of its runs has 'actions.value.limt': none of its runs has 'votes.answers.waiv'"
    )


@pytest.mark.parametrize(("node", "skills"), [("help", ["pay"]), ("model", ["pay", "find"])])
def test_an_agents_step_has_the_effect_that_it_called_and_a_description_has_none(node, skills):
    flow = {"cellmesh": 1, "metadata": {"name": "desk"}, "nodes": {node: ASK | {"skills": skills}}}
    chat = Dialogue(flow)
    chat.calls(*chat.open, ("pay", {})).ends(*chat.open, "paid").says(*chat.open)
    steps = [["agent", None], *[["describe", None]] * len(skills), ["model", "model:small"]]
    steps += [["skill", "skill:pay"], ["model", "model:small"]]
    rule = f"steps.map(s, [s.type, s.effect]) == {json.dumps(steps)}"
    assert judged(chat.bundle(), rule) == "held"
    assert judged(redacting(chat, [0]), rule).startswith("held" if len(skills) == 1 else "unjudged")


def test_what_a_document_declares_is_no_slip():
    declared = REFUND.replace("required: [order, amount]", "properties: {waive: {type: boolean}}")
    bundle = Play(declared, ORDER).bundle()
    assert judged(bundle, "!has(input.waive) && !steps.exists(s, s.node == 'pay')") == "held"
    assert judged(bundle, "steps.all(s, s.node != 'assess' || !has(s.input.to))") == "held"
    assert judged(bundle, "!steps.exists(s, s.outcome in ['error', 'rejected', 'true'])") == "held"
    assert judged(bundle, "input.amout > 5").startswith("unjudged: no such key 'amout'")
    assert judged(bundle, "input.amount") == "unjudged: a condition needs true or false, not int"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("requires: 'true'", "unknown key 'requires' (did you mean 'require'?)"),
        ("workflow: refund", "needs 'require', 'digests' or 'code'"),
        ("require:", "must be an expression, but is empty"),
        ("digests: []", "must not be empty"),
        ("digests: [c00eb278a975]", "not a whole digest"),
        ("require: inititor != null", "3:14: unknown name 'inititor' (did you mean 'initiator'?)"),
        ("require: votes.all(v, !has(v.votr))", "no field 'votr' in `vote` (did you mean 'voter'?)"),
        ("require: true || votes.filter(v, true).sortBy(v, v.time)[0].?prof.hasValue()", "'prof'"),
        ("require: cel.bind(all, steps + steps, all.exists(i, s, s.code.relase == 'x'))", "'relase'"),
        ("require: steps.map(s, s.code).all(c, !('sha' in c))", "no field 'sha' in `code`"),
        ("require: actions.all(a, a.action != 'suply')", "never 'suply' (did you mean 'supply'?)"),
        ("require: admin.all(a, !(a.act in ['publish', 'delete_person']))", "never 'delete_person'"),
        ("require: \"!('complete' == status)\"", "never 'complete' (did you mean 'completed'?)"),
        ("require: votes.all(v, v.proof != 'presense')", "did you mean 'presence'?"),
        ("require: steps.all(s, s.code != 'abc')", "compare one of its fields"),
        ("require: votes.all(v, v.roles != 'admin')", "a list never equals"),
        ("require: admin.all(a, !has(a.detail.rols))", "'rols' in its `detail` (did you mean 'roles'?)"),
        ("require: steps.all(s, s.type != 'skil')", "never 'skil' (did you mean 'skill'?)"),
        ("require: run.started != '2026-01-01'", "a timestamp never equals"),
        ("require: has(votes.voter)", "a list has no field 'voter'"),
        ("require: votes.count() > 1", "unknown function 'count'"),
        ("require: 'true'\n  - {name: one, code: x}", "two controls are named 'one'"),
    ],
)
def test_a_slip_in_the_file_is_refused_with_its_line(line, words):
    with pytest.raises(DocumentError, match=r"controls\.yaml:\d") as refusal:
        controls(f"controls:\n  - name: one\n    {line}\n")
    assert words in str(refusal.value)


@pytest.mark.parametrize("text", ["", "controls: []", "controls:", "control: [{name: a, code: b}]", "[]"])
def test_a_file_with_no_controls_is_refused(text):
    with pytest.raises(DocumentError):
        controls(text)
