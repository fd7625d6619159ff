"""Real processes that die, with no clean-up at all, just before or just after a chosen commit.

This file is also the program that does it. It forks a child for each life, which is much quicker than
starting Python again.
"""

import asyncio
import json
import os
import subprocess
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import cellmesh
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit.replay import verify
from cellmesh.journal.store.sqlite.store import SqliteStore

DIED = 9


@dataclass
class Timeline:
    """What became of one run."""

    status: str
    output: object
    verdict: str
    deaths: int
    effects: list
    """(effect key, attempt, value) for each call of the skill `note`."""
    completed: list
    """(run, path, attempt) for each `completed` entry, of children too."""

    def check_nothing_completed_ran_again(self):
        assert self.verdict == "complete"
        assert max(Counter((run, str(path)) for run, path, _ in self.completed).values()) == 1
        calls = Counter((key, attempt) for key, attempt, _ in self.effects)
        assert set(calls.values()) <= {1}, "an attempt ran twice"
        last = {key: attempt for key, attempt, _ in self.effects}
        assert not Counter(last.values()) - Counter(attempt for _, _, attempt in self.completed)


def timelines(document, mode, input=None):
    """`never`: no crash. `each`: a timeline for every commit boundary. `often`: one with many crashes."""
    command = [sys.executable, __file__, str(document), mode, json.dumps(input)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return [Timeline(**json.loads(line)) for line in done.stdout.splitlines()]


def _die_at(boundary):
    """Boundary 0 is before the first commit to a journal, 1 is after it, 2 is before the second."""
    commit, boundaries = SqliteStore.commit, count()

    async def fatal(store, writes, conditions=()):
        counts = any(getattr(write, "key", "").startswith("journal/") for write in writes)
        if counts and next(boundaries) == boundary:
            os._exit(DIED)
        revision = await commit(store, writes, conditions)
        if counts and next(boundaries) == boundary:
            os._exit(DIED)
        return revision

    SqliteStore.commit = fatal


async def _live(folder, document, given, deaths):
    @cellmesh.skill
    def note(value=None):
        step = cellmesh.context()
        with open(folder / "effects", "a") as effects:
            effects.write(json.dumps([step.effect_key, step.attempt, value]) + "\n")
        return value

    (folder / "effects").touch()
    async with cellmesh.open(folder / "home", skills=[note]) as mesh:
        run = await mesh.wait((await mesh.start(document, given, key="only")).id, 60)
        completed = [
            (each.id, entry.path, entry.attempt)
            for each in (await mesh.runs(limit=1000)).runs
            async for entry in mesh.journal(each.id)
            if entry.kind == "completed"
        ]
        verdict = verify(await mesh.export(run.id), Home(folder / "home").trust()).verdict
    effects = [json.loads(line) for line in (folder / "effects").read_text().splitlines()]
    timeline = Timeline(run.status, run.output, verdict, deaths, effects, completed)
    print(json.dumps(vars(timeline)), flush=True)


def _dies(folder, document, given, boundary, deaths):
    folder.mkdir(exist_ok=True)
    if (child := os.fork()) == 0:
        try:
            _die_at(boundary)
            asyncio.run(_live(folder, document, given, deaths))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (0, DIED):
        sys.exit(f"a life ended with status {status}")
    return status == DIED


def _main(document, mode, given):
    document, given = Path(document), json.loads(given)
    cellmesh.open  # noqa: B018 - Imported once, before the forks.
    if mode == "each":
        for boundary in count():
            folder = document.with_name(f"each-{boundary}")
            if not _dies(folder, document, given, boundary, 0):
                return
            _dies(folder, document, given, None, 1)
    for deaths in count():
        boundary = (5, 8, 7, 12)[deaths % 4] if mode == "often" else None
        if not _dies(document.with_name(mode), document, given, boundary, deaths):
            return


if __name__ == "__main__":
    del sys.path[0]  # Its neighbours have names such as `etcd` and `s3`.
    _main(*sys.argv[1:])
