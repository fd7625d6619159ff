"""Which code a skill is, as a cell records it and as a node or a control requires it."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

MAX_NAME = 128
_DIGEST = re.compile("[0-9a-fA-F]{64}")

CodeName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
"""A digest, a version or a release."""


class Code(Struct, frozen=True, omit_defaults=True, gc=False):
    """The code of a skill, as the process that runs it loaded it."""

    digest: Annotated[str, Meta(min_length=64, max_length=64)]
    """SHA-256 over its source files, in hex."""
    version: CodeName | None = None
    """Of its package."""
    release: CodeName | None = None
    """The name that the cell's operator gave."""

    def meets(self, accepted: Iterable[str]) -> bool:
        """Whether one of these names it. No version or release can stand in for a digest."""
        return any(
            each.lower() == self.digest if _DIGEST.fullmatch(each) else each in (self.version, self.release)
            for each in accepted
        )

    def __str__(self) -> str:
        names = ", ".join(filter(None, (self.version, self.release)))
        return f"{self.digest} ({names})" if names else self.digest


def satisfies(code: Code | None, required: tuple[str, ...]) -> bool:
    return not required or (code is not None and code.meets(required))
