"""The progress that a run's steps have reported."""

from msgspec.structs import replace

from cellmesh.cell.client.views import Progress, Step, StepState
from cellmesh.cell.service.runs.views import moment
from cellmesh.coordinator.runs import attempt_logs, keys
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import decode

_NO_SKILL = (StepState.APPROVAL, StepState.MESSAGE, StepState.CHILD)


async def with_heartbeats(storage: Storage, run: str, steps: list[Step]) -> list[Step]:
    """Also between attempts, and for a step that is held."""
    if all(step.state in _NO_SKILL for step in steps):
        return steps
    beats = await attempt_logs.read_beats(storage, run)

    def shown(step: Step) -> Step:
        if (beat := beats.get(keys.tag(step.path))) is None:
            return step
        details = decode(beat.details) if beat.details else None
        return replace(step, heartbeat=Progress(moment(beat.time), beat.attempt, details))

    return list(map(shown, steps)) if beats else steps
