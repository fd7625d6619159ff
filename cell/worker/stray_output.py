"""What a worker writes straight to its standard output and error, where nothing names an attempt."""

from collections.abc import Mapping

from cellmesh.cell.recording.echo import Echo
from cellmesh.cell.recording.log_buffer import Masker
from cellmesh.cell.worker.executions import Caller
from cellmesh.executors.ports import Output

DROPPED = (
    "some output of native code or of a shared thread or process was dropped, since several steps ran in "
    "this worker and it could be from any of them: `@cellmesh.skill(process=True)` keeps it\n"
)


class StrayOutput:
    """Of one worker. While steps run it may hold payloads, so it is shown only where their prints are."""

    def __init__(self, masker: Masker) -> None:
        self._echo = Echo(masker)
        self._told: set[int] = set()

    def write(self, output: Output, running: Mapping[int, Caller]) -> None:
        if not running:
            self._echo.write(output)
            return
        first = next(iter(running.values()))
        if len(running) == 1:
            first.noted(output)
            return
        first.noted(Output("handler", output.text))  # Such output is echoed, and is in no log.
        for id in running.keys() - self._told:
            running[id].noted(Output("cellmesh", DROPPED))
        self._told = set(running)

    def end_lines(self) -> None:
        self._echo.end_lines()
