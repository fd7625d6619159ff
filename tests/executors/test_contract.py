import pytest

import cellmesh

TERMS = """
    nodes:
      check:
        type: contract
        clauses:
          - {name: positive, check: input.amount > 0}
          - {name: small, check: input.amount < 100}
        schema: {type: object, required: [order]}
        value: ${{ input }}
      tell: {type: skill, skill: echo, input: {value: "${{ nodes.check.clauses.map(c, c.satisfied) }}"}}
    edges: [{from: check, to: tell, case: %s}]
"""


async def test_every_clause_is_reported(bench):
    assert (await bench.run(TERMS % "ok", {"amount": 5, "order": 1})).output == {"tell": [True, True, True]}
    assert (await bench.run(TERMS % "breached", {"amount": -5})).output == {"tell": [False, True, False]}


async def test_a_breach_that_no_edge_takes_refuses_the_run(bench):
    run = await bench.run(TERMS % "ok", {"amount": 500, "order": 1})
    assert (run.status, run.error) == ("refused", "check: the contract is breached: small")


async def test_a_clause_that_fails_is_an_error_not_a_breach(bench):
    run = await bench.run(TERMS % "breached", {"order": 1})
    assert run.status == "failed" and "clause 'positive'" in run.error and "clause 'small'" in run.error


async def test_a_run_keeps_the_published_contract_that_it_started_with(bench):
    text = """
        nodes: {wait: {type: inbox, agent: go}, check: {type: contract, contract: limit}}
        edges: [{from: wait, to: check}]
    """
    with pytest.raises(cellmesh.DocumentError, match="limit"):
        await bench.start(text, 50)
    await bench.client.publish_contract("limit", {"clauses": [{"name": "small", "check": "input < 100"}]})
    before = await bench.start(text, 50)
    await bench.client.publish_contract("limit", {"clauses": [{"name": "small", "check": "input < 10"}]})
    after = await bench.start(text, 50)
    for _ in range(2):
        await bench.client.send("go", {})
    assert [(await bench.finish(run)).status for run in (before, after)] == ["completed", "refused"]
