"""The failures that a run has gone on from, kept so that they show beside its status."""

from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Ending, Tolerated
from cellmesh.executors.machine import Result
from cellmesh.journal.records import Path, path_text

MAX_LISTED = 100
MAX_ERROR = 500


class ToleratedFailures(Struct):
    listed: list[Tolerated] = []
    count: int = 0

    def add(self, result: Result, first: bool = False) -> None:
        self.count += 1
        failed = Tolerated(result.node, result.outcome, result.error[:MAX_ERROR])
        self.listed.insert(0 if first else len(self.listed), failed)
        del self.listed[MAX_LISTED:]

    def withdraw(self, nodes: Collection[str]) -> None:
        """What tolerated the failures of these nodes has failed after all, and may try them again."""
        gone = set(nodes)
        self.count -= len(nodes)
        self.listed = [each for each in self.listed if each.node not in gone]

    def add_child(self, path: Path, ending: Ending) -> None:
        self.count += ending.tolerated_count
        inside = ending.tolerated[: MAX_LISTED - len(self.listed)]
        self.listed += [replace(each, node=f"{path_text(path)}/{each.node}") for each in inside]
