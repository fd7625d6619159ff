import asyncio
import time

import cellmesh
from tests.support.api import ALL, document

LEASE = 3
CALLERS = 50
NAP = document("nap", one={"type": "skill", "skill": "work"}, rest={"type": "parallel", "delay": "500ms"})


async def test_a_flood_of_starts_is_refused_in_part_and_costs_no_lease(etcd_cells):
    cells = etcd_cells
    cell = await cells.add("a", lease=LEASE, config={"api": {"max_runs": 20}})
    lease = (await cells.members())["a"].lease
    made = await cells.client.add_caller("flood", scopes=ALL)
    await cells.client.publish(NAP)
    accepted, refused = [], []

    async def flood(client, end):
        while time.monotonic() < end:
            try:
                accepted.append((await client.start("nap")).id)
            except cellmesh.Overloaded as error:
                refused.append(error)

    login = {"client_id": made.caller.client_id, "client_secret": made.client_secret}
    async with cellmesh.connect(cell.url, **login) as client:
        end = time.monotonic() + 2 * LEASE
        await asyncio.gather(*(flood(client, end) for _ in range(CALLERS)))

    assert accepted and refused
    assert {(await cells.finish(run)).status for run in accepted} == {"completed"}
    assert len(cells.effects()) == len(accepted)
    assert (await cells.members())["a"].lease == lease
