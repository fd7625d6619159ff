"""A program that embeds a cell and reports what changed in its process: `process_state.py STORE CONFIG`."""

import asyncio
import gc
import io
import json
import logging
import os
import signal
import sys
import threading


def state():
    loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    found = {
        "gc": (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()),
        "limits": (sys.getswitchinterval(), sys.getrecursionlimit(), threading.stack_size()),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, logging.getLogRecordFactory()),
        "paths": (os.getcwd(), tuple(sys.path)),
        "signals": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "loop policy": type(asyncio.get_event_loop_policy()),
        **{f"${name}": value for name, value in os.environ.items()},
    }
    for logger in loggers:
        handlers = [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
        if logger.level or handlers or not logger.propagate or logger.disabled:
            found[f"logger {logger.name}"] = logger.level, handlers, logger.propagate, logger.disabled
        if logger.filters:
            found[f"filters {logger.name}"] = list(logger.filters)
    return found


def main(store, config):
    log = io.StringIO()
    logging.basicConfig(level=logging.DEBUG, stream=log)
    before = state()

    def changed():
        now = state()
        return sorted(name for name in {*before, *now} if before.get(name) != now.get(name))

    import cellmesh

    @cellmesh.skill
    def look():
        return changed()

    nodes = {
        "call": {"type": "tool", "tool": "shop.report", "input": {"card": "payload-4711"}},
        "look": {"type": "skill", "skill": "look"},
    }
    metadata = {"name": "look", "output": "${{ nodes.look }}"}
    document = {
        "cellmesh": 1,
        "metadata": metadata,
        "nodes": nodes,
        "edges": [{"from": "call", "to": "look"}],
    }
    with cellmesh.open("home", store=store, config=config, skills=[look]) as mesh:
        run = mesh.wait(mesh.start(document).id, 60)
        assert run.status == "completed", run
        assert (
            cellmesh.verify(mesh.export(run.id), cellmesh.read_trust("home/root.pub")).verdict == "complete"
        )
        logging.getLogger("httpx2").info("the program's own request")
    print(json.dumps({"during": run.output, "after": changed(), "log": log.getvalue()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
