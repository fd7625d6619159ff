"""What must be the same for a run that another cell has replayed."""

from tests.support.runs import write
from tests.support.waits import site_fixture  # noqa: F401

LOOKALIKES = ["a", "ab", "a/b", "a.b", "a:b", "a/b/", "é", "e\u0301", "A"]


async def test_ids_that_look_alike_get_children_and_answers_of_their_own(site):
    head = "metadata: {name: child, output: '${{ [input, nodes.ask] }}'}\n"
    write(site.folder, head + "nodes: {ask: {type: inbox, link: true}}", "child")
    nodes = [f'"{name}": {{type: subgraph, workflow: child.yaml, input: "{name}"}}' for name in LOOKALIKES]
    run = await site.start(f"nodes: {{{', '.join(nodes)}}}")
    launched = await site.reached(run, "child", len(LOOKALIKES))
    assert len({entry.detail["run"] for entry in launched}) == len(LOOKALIKES)
    await site.restart()
    for number, entry in enumerate(launched, 1):
        child = await site.child(run, number)
        await site.step(child, "message")
        await site.client.signal(child, entry.path[0][0])
    assert (await site.finish(run)).output == {name: [name, name] for name in LOOKALIKES}


async def test_a_step_sees_the_same_value_and_type_live_and_after_a_resume(site):
    value = [2**80, 2**63, 1.0, (1, 2), -0.0, 1e300, {"b": 1, "a": True}, None]
    run = await site.start(
        """
        nodes:
          give: {type: skill, skill: do, input: {name: give, value: "${{ input }}"}}
          live: {type: skill, skill: do, input: {name: live, value: "${{ [nodes.give, input] }}"}}
          ask: {type: inbox, link: true}
          later: {type: skill, skill: do, input: {name: later, value: "${{ [nodes.give, input] }}"}}
        edges: [{from: give, to: live}, {from: live, to: ask}, {from: ask, to: later}]
        """,
        value,
    )
    await site.step(run, "message")
    await site.restart()
    await site.client.signal(run)
    await site.finish(run)
    value[3] = [1, 2]
    assert repr(site.seen["live"]) == repr(site.seen["later"]) == repr([value, value])
