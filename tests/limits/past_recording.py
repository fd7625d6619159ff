"""Logs, heartbeats and files."""

from cellmesh.cell.recording import log_buffer, transfers
from cellmesh.coordinator.runs import attempt_logs, files
from cellmesh.executors.ports import MAX_HEARTBEAT_BYTES
from tests.limits.stated import elsewhere

FLOOD = "cell/recording/test_logs.py::a_flood_keeps_its_ends_and_does_not_fill_etcd"
FILES = "cell/recording/test_files.py::the_size_and_the_number_of_files_have_limits"

elsewhere("An attempt's log", log_buffer.HEAD_CHARACTERS + log_buffer.TAIL_CHARACTERS, FLOOD)
elsewhere("An attempt's log in the store, compressed", attempt_logs.INLINE_BYTES, FLOOD)
elsewhere(
    "A line of a log",
    log_buffer.MAX_LINE,
    "cell/recording/test_logs.py::no_secret_is_kept_and_a_crash_loses_nothing",
)
elsewhere(
    "A heartbeat's details",
    MAX_HEARTBEAT_BYTES,
    "cell/recording/test_heartbeats.py::"
    "a_completed_step_leaves_no_heartbeat_and_a_failed_one_none_past_archiving",
)
elsewhere("A `File`", files.MAX_FILE_BYTES, FILES, lowered=True)
elsewhere("Files that a step takes or returns", transfers.MAX_FILES, FILES, lowered=True)
