"""An admin adds and removes people through cells that may die."""

import io

from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger.export import MeshExport, Withheld
from cellmesh.journal.admin import Act
from cellmesh.journal.periods import Part, framed
from tests.simulation.scenario import Scenario

TENANT = "administered"


class Administration(Scenario):
    async def act(self):
        for number in range(4):
            await self.mesh.people.dawdle(6)
            await self._change(self.random.choice("ab"), self.random.choice((f"role{number}",) * 2 + (None,)))

    async def _change(self, name, role):
        await self.mesh.people.call(
            lambda client: client.save_person(name, roles=[role]) if role else client.remove_person(name),
            TENANT,
        )

    async def check(self):
        """Each record has its leaf, and together they give the directory as it is."""
        storage, fail = self.mesh.storage, self.world.fail
        head = [chunk async for chunk in (await MeshExport.open(storage, None)).head(Withheld())]
        found = audit(io.BytesIO(b"".join([*head, framed(Part.END)])), self.mesh.trust, None)
        if found.problem or found.admin_faults:
            fail(f"the admin records do not pass: {found.problem or found.admin_faults}")
        recorded = {}
        for record in sorted(found.admin, key=lambda record: record.order):
            if record.tenant == TENANT:
                self.world.counts["admin record"] += 1
                recorded[record.subject] = None if record.act is Act.REMOVE_PERSON else record.detail["roles"]
        listed = {each.name: list(each.roles) for each in await LocalClient(storage, tenant=TENANT).people()}
        if listed != {name: roles for name, roles in recorded.items() if roles is not None}:
            fail(f"the directory has {listed}, and the records give {recorded}")
