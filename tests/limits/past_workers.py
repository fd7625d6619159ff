"""The limits of worker processes. Their scenarios are among the tests of workers."""

from cellmesh.cell.worker import pool, serving, worker
from cellmesh.coordinator.core import step
from cellmesh.executors.functions import pinning
from tests.limits.stated import elsewhere

PROCESSES, STOPPING = "cell/worker/test_processes.py::", "cell/worker/test_stopping.py::"

elsewhere(
    "Times that a step's worker dies",
    step.MAX_CRASHES,
    PROCESSES + "a_step_that_kills_its_worker_is_an_incident_and_its_neighbour_loses_no_attempt",
)
elsewhere(
    "Dedicated workers of a cell",
    pool.MAX_DEDICATED,
    PROCESSES + "past_the_limit_a_timed_step_shares_a_worker_and_another_waits",
    lowered=True,
)
elsewhere(
    "Time for a worker to load its skills",
    pool.START_SECONDS,
    PROCESSES + "skills_that_end_or_hang_as_they_load_are_refused",
    lowered=True,
)
elsewhere(
    "Source of the skills and your own modules",
    pinning.MAX_SOURCE_BYTES,
    "cell/worker/test_code.py::more_source_than_a_worker_can_be_given_is_refused",
)
elsewhere(
    "Threads that skills leave in a worker",
    serving.MAX_LEAKED_THREADS,
    "mesh/test_workers.py::skills_that_die_hang_fork_or_leak_cost_no_cell_no_lease_and_no_other_run",
)
elsewhere(
    "Wait for a stopped thread under `open`",
    worker.STUCK_SECONDS,
    STOPPING + "a_thread_that_never_returns_is_an_incident_that_a_cancel_does_not_pass",
    lowered=True,
)
