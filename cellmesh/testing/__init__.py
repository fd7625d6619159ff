"""For tests of workflows and skills: a temporary mesh with a clock of its own, and a skill's context."""

from cellmesh.testing.client import BlockingMesh, Mesh
from cellmesh.testing.skill_context import RecordingContext, context
from cellmesh.testing.temporary import mesh

__all__ = ["BlockingMesh", "Mesh", "RecordingContext", "context", "mesh"]
