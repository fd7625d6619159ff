"""An admin adds and removes people through cells that may die, and asks again when unsure."""

import asyncio
import io
import random
from contextlib import suppress

from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger.export import MeshExport, Withheld
from cellmesh.journal.admin import Act
from cellmesh.journal.periods import Part, framed
from cellmesh.journal.store.contract import Unavailable

TENANT = "administered"


async def administer(world):
    chance = random.Random(f"administration {world.seed}")
    for number in range(4):
        await asyncio.sleep(chance.uniform(0, 6))
        if hosts := [host for host in world.hosts.values() if host.cell is not None]:
            host = chance.choice(hosts)
            client = LocalClient(host.cell.storage, host.cell, TENANT)
            act = _act(client, chance.choice("ab"), chance.choice((f"role{number}", f"role{number}", None)))
            await asyncio.wait([host.process.spawn(act)], timeout=5)


async def _act(client, name, role):
    with suppress(Unavailable, NotFound):
        await (client.remove_person(name) if role is None else client.save_person(name, roles=[role]))


async def check_records(world):
    """Each has its leaf, and together they give the directory as it is."""
    storage = world.storage(world.clients)
    head = [chunk async for chunk in (await MeshExport.open(storage, None)).head(Withheld())]
    found = audit(io.BytesIO(b"".join([*head, framed(Part.END)])), world.trust, None)
    if found.problem or found.admin_faults:
        world.fail(f"the admin records do not pass: {found.problem or found.admin_faults}")
    recorded = {}
    for record in found.admin:
        if record.tenant == TENANT:
            recorded[record.subject] = None if record.act is Act.REMOVE_PERSON else record.detail["roles"]
    listed = {each.name: list(each.roles) for each in await LocalClient(storage, tenant=TENANT).people()}
    if listed != {name: roles for name, roles in recorded.items() if roles is not None}:
        world.fail(f"the directory has {listed}, and the records give {recorded}")
