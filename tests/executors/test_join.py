import pytest

BRANCHES = {
    "quick": "{type: skill, skill: echo, input: {value: quick}}",
    "slow": "{type: skill, skill: echo, delay: 300ms, input: {value: slow}}",
    "never": "{type: skill, skill: hang}",
    "broken": "{type: skill, skill: fail}",
    "timed_out": "{type: skill, skill: hang, timeout: 10ms}",
    "refusing": "{type: gate, effects: {them: -1}}",
    "untaken": "{type: parallel}",
}


def joining(settings, *branches, edges=""):
    nodes = "".join(f"  {name}: {BRANCHES[name]}\n" for name in branches)
    edges += "".join(f"  - {{from: {name}, to: met}}\n" for name in branches)
    if "untaken" in branches:
        nodes += '  choose: {type: conditional, if: "false"}\n'
        edges += "  - {from: choose, to: untaken, case: true}\n"
    return f"nodes:\n{nodes}  met: {{type: join, {settings}}}\n  other: {{type: parallel}}\nedges:\n{edges}"


@pytest.mark.parametrize(
    ("settings", "branches", "output"),
    [
        ("strategy: all", "slow quick", {"slow": "slow", "quick": "quick"}),
        ("strategy: all", "untaken quick", {"quick": "quick"}),
        ("strategy: any", "untaken slow", "slow"),
        ("strategy: any", "broken timed_out slow", "slow"),
        ("strategy: any, rest: cancel", "never quick", "quick"),
        ("strategy: quorum, count: 2", "broken slow quick", {"slow": "slow", "quick": "quick"}),
        ("strategy: quorum, count: 2, rest: cancel", "never slow quick", {"slow": "slow", "quick": "quick"}),
    ],
)
async def test_a_join_fires_once_with_the_branches_that_count(bench, settings, branches, output):
    run = await bench.run(joining(settings, *branches.split()))
    assert repr(run.output["met"]) == repr(output)
    assert (await bench.nodes(run.id, "intent")).count("met") == 1


async def test_the_rest_finishes_unless_it_is_cancelled(bench):
    text = """
        nodes:
          quick: {type: parallel}
          slow: {type: skill, skill: echo}
          then: {type: skill, skill: fail}
          met: {type: join, strategy: any}
        edges: [{from: quick, to: met}, {from: slow, to: then}, {from: then, to: met}]
    """
    finished = await bench.run(text)
    assert (finished.status, await bench.nodes(finished.id, "failed")) == ("completed", ["then"])
    cancelled = await bench.run(text.replace("any", "any, rest: cancel"))
    assert (cancelled.status, await bench.nodes(cancelled.id, "skipped")) == ("completed", ["then"])


async def test_a_loser_that_something_else_needs_is_not_cancelled(bench):
    text = joining("strategy: any, rest: cancel", "quick", "slow", edges="  - {from: slow, to: other}\n")
    assert "other" in (await bench.run(text)).output


@pytest.mark.parametrize("settings", ["strategy: all", "strategy: any"])
async def test_a_join_whose_every_edge_is_dead_is_skipped(bench, settings):
    run = await bench.run(joining(settings, "untaken"))
    assert (run.status, await bench.nodes(run.id, "skipped")) == ("completed", ["untaken", "met"])


@pytest.mark.parametrize(
    ("settings", "branches", "status", "error"),
    [
        ("strategy: all", "broken never", "failed", "broken: ValueError"),
        (
            "strategy: any",
            "broken untaken",
            "failed",
            "0 of the 1 needed branches arrived (broken: ValueError",
        ),
        ("strategy: quorum, count: 2", "broken timed_out never", "failed", "0 of the 2 needed"),
        ("strategy: quorum, count: 2", "untaken quick", "failed", "1 of the 2 needed"),
        ("strategy: any", "refusing slow", "refused", "net_negative"),
    ],
)
async def test_what_a_join_does_not_absorb_ends_the_run(bench, settings, branches, status, error):
    run = await bench.run(joining(settings, *branches.split()))
    assert run.status == status and error in run.error


async def test_a_failure_that_also_leads_elsewhere_is_not_absorbed(bench):
    run = await bench.run(joining("strategy: any", "broken", "slow", edges="  - {from: broken, to: other}\n"))
    assert run.status == "failed"


async def test_a_handled_refusal_blocks_a_join_even_through_a_node_that_was_also_not_chosen(bench):
    run = await bench.run("""
        nodes:
          choose: {type: conditional, if: "false"}
          gate: {type: gate, effects: {them: -1}, delay: 50ms}
          told: {type: parallel}
          between: {type: parallel}
          free: {type: parallel}
          met: {type: join}
        edges:
          - {from: choose, to: between, case: true}
          - {from: gate, to: between}
          - {from: gate, to: told, case: refused}
          - {from: between, to: met}
          - {from: free, to: met}
    """)
    assert (run.status, run.output) == ("completed", {"told": []})
