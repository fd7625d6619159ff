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
        os.kill(os.getpid(), signal.SIGKILL)  # kill -9: this cell also coordinates the run
    return f"packed by {step.cell}"


@cellmesh.skill
def ship():
    return f"shipped by {cellmesh.context().cell}"
