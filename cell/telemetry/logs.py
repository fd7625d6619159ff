"""Log records as JSON, one to a line."""

import json
import logging
import re
from datetime import UTC, datetime

from cellmesh.coordinator.core.ids import RUN_ID

_RUN = re.compile(rf"\b{RUN_ID.pattern}\b")


class JsonLines(logging.Formatter):
    def __init__(self, cell: str) -> None:
        super().__init__()
        self._cell = cell

    def format(self, record: logging.LogRecord) -> str:
        """An exception's own text may hold a payload, so only its type is told."""
        message = record.getMessage()
        if record.name == "asyncio":  # Its further lines quote the exception.
            message = message.partition("\n")[0]
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "cell": self._cell,
            "message": message,
        }
        if run := _RUN.search(message):
            line["run"] = run[0]
        if record.exc_info and record.exc_info[0] is not None:
            line["exception"] = record.exc_info[0].__name__
        return json.dumps(line)
