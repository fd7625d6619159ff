"""Who may use what a config declares, with which data, and how often."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from cellmesh.executors.effects.config import Governed
from cellmesh.executors.ports import Context, Host, Rejected, Transient

MAX_RATE_WAIT_SECONDS = 60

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
        self._refilled: dict[str, float] = {}
        """When each entry's allowance of calls will be whole again."""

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
        if entry.clearance is not None:
            limit = rank(entry.clearance, self._host)
            if context.clearance is not None and rank(context.clearance, self._host) > limit:
                raise self._refusal(
                    f"{what!r} takes data up to {entry.clearance!r} and this step is {context.clearance!r}: "
                    f"declassify what it reads, or raise `{self.section}.{name}.clearance`"
                )
        return entry

    async def pace(self, name: str) -> None:
        """Wait for a turn under the entry's rate, which allows a burst of its `calls`."""
        rate = self.entries[name].rate
        if rate is None:
            return
        now = time.monotonic()
        refilled = max(self._refilled.get(name, now), now) + rate.seconds / rate.calls
        wait = refilled - rate.seconds - now
        if wait > MAX_RATE_WAIT_SECONDS:
            raise Transient(
                f"{name!r} is past its rate of {rate.calls} in {rate.seconds:g} s: give the node a `retry`",
                retry_after=wait,
            )
        self._refilled[name] = refilled
        await asyncio.sleep(max(wait, 0))

    async def admit(self, name: str, context: Context) -> _G:
        entry = self.check(name, context)
        await self.pace(name)
        return entry


def rank(level: str, host: Host) -> int:
    if level not in host.levels:
        raise Rejected(f"{level!r} is not a clearance level: use one of {', '.join(host.levels)}")
    return host.levels.index(level)


def _fits(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
