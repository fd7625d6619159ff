"""Who may use what a config declares, and with which data."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from cellmesh.executors.effects.config import Governed
from cellmesh.executors.ports import Context, Host, Rejected

_G = TypeVar("_G", bound=Governed)


class Policy(Generic[_G]):
    """Guards the entries of one section of the config."""

    def __init__(
        self, section: str, entries: Mapping[str, _G], host: Host, refusal: type[Exception] = Rejected
    ) -> None:
        self.section = section
        self.entries = entries
        self._host = host
        self._refusal = refusal

    def check(self, name: str, context: Context, tool: str = "") -> _G:
        """The entry, if this step may use it."""
        entry = self.entries.get(name)
        if entry is None:
            known = ", ".join(sorted(self.entries)) or "none"
            raise Rejected(
                f"cell {context.cell!r} has no {name!r} under `{self.section}` (it has {known}): "
                "declare it in the file given to --config"
            )
        what = f"{name}.{tool}" if tool else name
        if not any(
            _fits(context.tenant, rule.tenants)
            and _fits(context.workflow, rule.workflows)
            and _fits(tool, rule.tools)
            for rule in entry.allow or ()
        ):
            raise self._refusal(
                f"{what!r} is not allowed for tenant {context.tenant!r} in workflow {context.workflow!r}: "
                f"add a rule to `{self.section}.{name}.allow` in the cell's config"
            )
        if rank(context.clearance, self._host) > (limit := rank(entry.clearance, self._host)):
            raise self._refusal(
                f"{what!r} takes data up to {self._host.levels[limit]!r} and this step is "
                f"{context.clearance!r}: if it may have such data, set `{self.section}.{name}.clearance` in "
                "the cell's config. If not, declassify what the step reads"
            )
        return entry


def rank(level: str | None, host: Host) -> int:
    """None is the lowest."""
    if level is None:
        return 0
    if level not in host.levels:
        raise Rejected(f"{level!r} is not a clearance level: use one of {', '.join(host.levels)}")
    return host.levels.index(level)


def _fits(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
