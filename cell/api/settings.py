"""The `api:` section of a cell's config."""

from typing import Annotated

from msgspec import Meta, field

from cellmesh.executors.effects.config import Positive, Rate, Section
from cellmesh.executors.tool import DECLARED_NAME

Name = Annotated[str, Meta(min_length=1, max_length=255)]


class Hook(Section, frozen=True, kw_only=True):
    """An address, `/hooks/NAME`, whose signed posts go to an inbox."""

    agent: Name
    secret: Annotated[str, Meta(min_length=1)]
    tenant: Name = "default"
    header: Name | None = None
    """Holds the hex HMAC-SHA256 of the body. Without it, posts are signed as Standard Webhooks."""


class ApiSettings(Section, frozen=True, kw_only=True):
    """Each limit is of one cell."""

    max_body_bytes: Positive = 20 * 1024 * 1024
    rate: Rate = Rate(calls=20_000, seconds=10)
    """Of each caller, and of each hook."""
    refusal_rate: Rate = Rate(calls=300, seconds=10)
    """Of bad credentials, tokens and signatures from one address."""
    max_runs: Positive = 5_000
    """A cell that drives this many runs refuses starts."""
    max_waits: Positive = 2_000
    """Waits and streams that one caller holds open."""
    token_seconds: Annotated[int, Meta(ge=1, le=86_400)] = 3_600
    hooks: dict[str, Hook] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.hooks:
            if not DECLARED_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a hook: use up to 64 letters, digits, `_` and `-`")
