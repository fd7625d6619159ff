"""The versions of the rules by which a document runs. A run's start says which one it follows."""

from typing import Final, Literal, TypeAlias

Format: TypeAlias = Literal[1, 2]

FORMAT: Final = 2
"""What every new run follows."""
