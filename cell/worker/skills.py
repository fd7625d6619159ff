"""The skills of a cell. Those named as files or modules are in workers, and any others in its own process."""

from collections.abc import Mapping

from msgspec.structs import replace

from cellmesh.cell.worker.pool import Pool
from cellmesh.dsl.code import Code
from cellmesh.executors.functions.descriptions import Description, merged
from cellmesh.executors.functions.hosting import SkillSet


class Skills:
    def __init__(
        self, own: SkillSet | None = None, pool: Pool | None = None, release: str | None = None
    ) -> None:
        self._release = release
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

    def released(self, code: Code) -> Code:
        return code if self._release is None else replace(code, release=self._release)

    def code(self) -> dict[str, Code]:
        """By offer, as the skills were first loaded."""
        return {f"skill:{name}": self.released(each.code) for name, each in self.descriptions.items()}
