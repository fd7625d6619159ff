"""The skills of a cell. Those named as files or modules are in workers, and any others in its own process."""

from collections.abc import Mapping

from cellmesh.cell.worker.pool import Pool
from cellmesh.executors.functions.descriptions import Description, merged
from cellmesh.executors.functions.hosting import SkillSet


class Skills:
    def __init__(self, own: SkillSet | None = None, pool: Pool | None = None) -> None:
        self.own, self.pool = SkillSet() if own is None else own, pool
        self.descriptions: dict[str, Description] = merged(self.own.descriptions())
        """Those in workers are among them once `loaded` has returned."""
        self._loading = pool

    async def loaded(self) -> Mapping[str, Description]:
        """Wait for the workers. Raises `SkillError`."""
        if self._loading is not None:
            self.descriptions = merged(await self._loading.described(), self.own.descriptions())
            self._loading = None
        return self.descriptions
