from itertools import pairwise

import pytest

from cellmesh import Rejected
from tests.support.moved import do, moved_fixture  # noqa: F401
from tests.support.plays import Play
from tests.support.runs import write


class Declined(Rejected):
    pass


def handled(node):
    return f"""
        metadata: {{name: flow, output: "${{{{ errors.a.type }}}}"}}
        nodes: {{a: {node}, b: {{type: parallel}}, c: {{type: parallel}}}}
        edges: [{{from: a, to: b, case: error}}, {{from: a, to: c, case: timeout}}]
    """


async def test_the_type_is_the_class_of_the_exception_or_the_engines_word(moved):
    write(moved.folder, f"nodes: {{a: {do('a')}}}", "child")
    for node, raised, expected in [
        (do("a"), ConnectionResetError(), "ConnectionResetError"),
        (do("a"), Declined("no funds"), "Declined"),
        (do("a"), ExceptionGroup("both", [KeyError(), Declined()]), "Declined"),
        (f"{{type: parallel, over: '[1]', body: {{nodes: {{x: {do('a')}}}}}}}", KeyError(), "KeyError"),
        ("{type: subgraph, workflow: child.yaml}", KeyError(), "KeyError"),
        (do("a", value="1 / 0"), None, "expression"),
        (do("a", 'set: {x: "${{ 1 / 0 }}"}'), None, "expression"),
        ("{type: inbox, link: true, timeout: 1d}", None, "timeout"),
        ("{type: gate, effects: '${{ 1 }}'}", None, "error"),
    ]:
        moved.faults["a"] = [raised] if raised else []
        assert (await moved.run(handled(node))).output == expected


def test_a_run_of_format_1_sees_no_type():
    text = handled("{type: conditional, if: input.x}").replace("errors.a.type", "errors.a")
    play = Play("        cellmesh: 1" + text, format=1)
    assert list(play.core.ending.output) == ["outcome", "message", "node"]


@pytest.mark.parametrize(
    ("rule", "attempts"),
    [
        ("only: ConnectionError", 2),
        ("only: [OSError, timeout]", 3),
        ("only: OSError, except: ConnectionResetError", 1),
        ("except: [LookupError]", 3),
        ("only: Exception", 4),
    ],
)
async def test_a_retry_names_types_with_their_subclasses(moved, rule, attempts):
    moved.faults["a"] = [ConnectionResetError(), TimeoutError(), KeyError(), Declined(), KeyError()]
    await moved.run(f"nodes: {{a: {do('a', f'retry: {{attempts: 9, {rule}}}')}}}")
    assert len(moved.calls) == attempts


async def test_jitter_spreads_backoffs_within_their_share(moved):
    moved.faults["a"] = [OSError()] * 12
    retry = "retry: {attempts: 13, backoff: 1000s, max_backoff: 1000s, jitter: 0.25}"
    run = await moved.run(f"nodes: {{a: {do('a', retry)}}}")
    waits = [after - before for before, after in pairwise(await moved.seconds(run.id, "intent", "a"))]
    assert 750 <= min(waits) < max(waits) <= 1000


async def test_defaults_retry_and_hold_an_effect(moved):
    moved.faults["a"] = [OSError()] * 3
    defaults = "defaults: {retry: {attempts: 3}, on_failure: hold}"
    run = await moved.start(f"metadata: {{name: flow, {defaults}}}\nnodes: {{a: {do('a')}}}")
    await moved.mesh.advance("1m")
    assert ((await moved.mesh.get(run)).status, len(moved.calls)) == ("held", 3)
