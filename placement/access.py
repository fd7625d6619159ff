"""Whom a cell's `allow` rules let use what it offers, in the form that it publishes to its peers."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct


class Grant(Struct, frozen=True, omit_defaults=True):
    """One rule, as lists of shell-style patterns."""

    tenants: tuple[str, ...]
    workflows: tuple[str, ...] = ("*",)
    tools: tuple[str, ...] = ("*",)


Access: TypeAlias = dict[str, tuple[Grant, ...]]
"""By offer, or by `tool:SERVER`. The key `skill` covers every other skill. What is not covered is open."""


def permits(access: Access, offer: str, tenant: str, workflow: str | None) -> bool:
    """Without a workflow, whether any may. For `tool:SERVER.*`, whether some tool of the server is open."""
    kind = offer.partition(":")[0]
    key, _, tool = offer.partition(".") if kind == "tool" else (offer, "", "")
    grants = access.get(key, access.get(kind))
    return grants is None or _granted(grants, tenant, workflow, tool)


@lru_cache(4096)
def _granted(grants: tuple[Grant, ...], tenant: str, workflow: str | None, tool: str) -> bool:
    return any(
        _fits(tenant, grant.tenants)
        and (workflow is None or _fits(workflow, grant.workflows))
        and (tool == "*" or _fits(tool, grant.tools))
        for grant in grants
    )


def _fits(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
