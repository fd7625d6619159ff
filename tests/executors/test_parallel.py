import asyncio
from itertools import accumulate

import pytest

from cellmesh import DocumentError
from tests.support.plays import Play
from tests.support.runs import run


def each(body, settings=""):
    return f"""
        metadata: {{name: flow, output: "${{{{ [nodes.each, errors.?each.orValue([]).map(e, e.index)] }}}}"}}
        nodes:
          each: {{type: parallel, over: input, {settings}
                  body: {{output: "${{{{ nodes.a }}}}", nodes: {{a: {body}}}}}}}
    """


ECHO = '{type: skill, skill: echo, input: {value: "${{ [index, item] }}"}}'
ODD_FAILS = '{type: skill, skill: fail, input: {when: "${{ item % 2 == 1 }}", value: "${{ item }}"}}'


async def test_no_items_give_an_empty_list(bench):
    assert (await bench.run(each(ECHO), [])).output == [[], []]


async def test_the_items_may_be_written_out_and_the_limits_computed(bench):
    flow = each(ODD_FAILS, 'tolerate: "${{ input }}", max_concurrency: "${{ input }}",')
    run = await bench.run(flow.replace("over: input", 'over: [2, "${{ input }}", 4]'), 1)
    assert run.output == [[2, None, 4], [1]]


async def test_an_unquoted_list_of_reads_is_not_taken_for_text(bench):
    with pytest.raises(DocumentError, match="put the whole list in quotes"):
        await bench.run(each(ECHO).replace("over: input", "over: [input.a, input.b]"), {})


async def test_results_are_in_item_order_however_they_finish(tmp_path):
    turns = [asyncio.Event() for _ in range(13)]
    turns[12].set()

    async def backwards(item):
        await turns[item + 1].wait()
        turns[item].set()
        return item

    text = each('{type: skill, skill: backwards, input: {item: "${{ item }}"}}')
    assert (await run(tmp_path, text, [backwards], list(range(12)))).output[0] == list(range(12))


async def test_max_concurrency_bounds_the_items_under_way(bench):
    ended = await bench.run(each(ECHO, "max_concurrency: 2,"), list("abcde"))
    assert ended.output[0] == [[index, item] for index, item in enumerate("abcde")]
    under_way = [
        {"intent": 1, "completed": -1}.get(e.kind, 0)
        for e in await bench.entries(ended.id)
        if len(e.path) == 2
    ]
    assert max(accumulate(under_way)) == 2


async def test_tolerated_items_yield_null_and_are_listed(bench):
    assert (await bench.run(each(ODD_FAILS, "tolerate: 2,"), [0, 1, 2, 3])).output == [
        [0, None, 2, None],
        [1, 3],
    ]


async def test_one_failure_too_many_fails_the_node_and_names_the_item(bench):
    ended = await bench.run(each(ODD_FAILS, "tolerate: 1, max_concurrency: 1,"), [1, 2, 3, 4])
    assert ended.status == "failed" and ended.error.startswith("each[2]/a: ValueError")
    assert "each[3]/a" not in await bench.nodes(ended.id, "intent")


def test_the_error_says_that_the_limit_was_passed_except_in_format_1():
    text = "        cellmesh: 1" + each(
        "{type: conditional, if: item.ok}", "tolerate: 1, max_concurrency: 1,"
    )
    old, new = (Play(text, [{}, {"ok": True}, {}, {}, {}], format=n).core.ending.error for n in (1, 2))
    assert new == old + (
        " (2 of 5 items failed, one more than `tolerate: 1` allows, which stopped 2 more; "
        "earlier failures: each[0]/a)"
    )


async def test_a_refusal_is_never_tolerated(bench):
    ended = await bench.run(each('{type: gate, effects: {us: "${{ item }}"}}', "tolerate: 5,"), [1, -1])
    assert ended.status == "refused"


async def test_over_must_be_a_list_within_the_limit(bench):
    assert "must give a list" in (await bench.run(each(ECHO), {"a": 1})).error
    assert "limit of 100,000" in (await bench.run(each(ECHO), [0] * 100_001)).error


async def test_a_body_sees_outer_nodes_unless_it_has_one_of_that_name(bench):
    ended = await bench.run("""
        nodes:
          a: {type: skill, skill: echo, input: {value: outer a}}
          b: {type: skill, skill: echo, input: {value: outer b}}
          each:
            type: parallel
            over: "[1]"
            body:
              output: ${{ [nodes.a, nodes.b] }}
              nodes: {a: {type: skill, skill: echo, input: {value: inner a}}}
        edges: [{from: a, to: each}, {from: b, to: each}]
    """)
    assert ended.output == {"each": [["inner a", "outer b"]]}
