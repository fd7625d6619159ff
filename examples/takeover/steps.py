import os
import signal

import cellmesh


@cellmesh.skill
def charge():
    return f"charged by {cellmesh.context().cell}"


@cellmesh.skill
def pack():
    step = cellmesh.context()
    if step.attempt == 1:
        # kill -9 of the cell that this worker belongs to, which also coordinates the run
        os.kill(int(os.environ["CELLMESH_CELL_PID"]), signal.SIGKILL)
    return f"packed by {step.cell}"


@cellmesh.skill
def ship():
    return f"shipped by {cellmesh.context().cell}"
