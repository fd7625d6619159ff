"""Schedules: once for each due time, through daylight saving, downtime and any number of cells."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

import cellmesh
from cellmesh import testing
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import recovery
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.service.schedules import manual, scheduler
from cellmesh.cell.service.schedules.cron import Cron
from cellmesh.cell.service.schedules.scheduler import Scheduler
from cellmesh.coordinator.core.ids import first_id_at
from cellmesh.coordinator.runs import clock, keys, queue_limit
from cellmesh.coordinator.runs.marks import DELETED_BEFORE
from cellmesh.journal.store.contract import DeletePrefix, Put, StoreError, Unavailable
from tests.support.api import LINK, QUICK, document, served
from tests.support.cells import mesh
from tests.support.runs import until


def at(text):
    return int(datetime.fromisoformat(f"{text}Z").timestamp())


class Past:
    """A mesh with no cell, whose clock the test sets. Three schedulers race, each on its own connection."""

    def __init__(self, storages, monkeypatch):
        self.storages, self.client, self._patch = storages, LocalClient(storages[0]), monkeypatch

    async def save(self, time, cron, name="job", workflow="quick", **options):
        with self._patch.context() as patch:
            patch.setattr(clock, "now", lambda: at(time) * 1000)
            return await self.client.save_schedule(name, workflow, cron, **{"overlap": "allow"} | options)

    async def fire(self, now):
        await asyncio.gather(*(Scheduler(storage).fire(now) for storage in self.storages))

    async def started(self):
        return sorted(run.correlation[:16] for run in (await self.client.runs(limit=1000)).runs)


@pytest.fixture
async def past(tmp_path, monkeypatch):
    home = Home(tmp_path / "home").create()
    async with AsyncExitStack() as stack:
        storages = [await stack.enter_async_context(connected(home, configure())) for _ in range(3)]
        past = Past(storages, monkeypatch)
        await past.client.publish(QUICK)
        yield past


# In Paris the clocks skip 02:00-03:00 at 01:00 UTC on 29 March 2026, and repeat it on 25 October.
@pytest.mark.parametrize(
    ("day", "cron", "times"),
    [
        ("2026-03-29", "30 2 * * *", ["01:00"]),
        ("2026-03-29", "0 30 2 * * *", ["01:00"]),
        ("2026-03-29", "0,30 2,3 * * *", ["01:00", "01:30"]),
        ("2026-03-29", "30 * * * *", ["00:30", "01:30", "02:30"]),
        ("2026-10-25", "30 2 * * *", ["00:30"]),
        ("2026-10-25", "0 30 2 * * *", ["00:30"]),
        ("2026-10-25", "30 * * * *", ["00:30", "01:30", "02:30"]),
    ],
)
async def test_daylight_saving_neither_drops_nor_repeats_a_run(past, day, cron, times):
    await past.save(f"{day}T00:00", cron, timezone="Europe/Paris", catch_up="none")
    for now in range(at(f"{day}T00:00"), at(f"{day}T03:00"), 1800):
        await past.fire(now)
    assert await past.started() == [f"{day}T{time}" for time in times]


def test_a_time_is_not_due_again_from_within_the_repeated_hour():
    assert Cron("30 2 * * *", "Europe/Paris").after(at("2026-10-25T01:10")) == at("2026-10-26T01:30")


@pytest.mark.parametrize("zone", ["America/Santiago", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize("expression", ["0 0 * * *", "30 23 * * *", "15 2 * * *"])
def test_a_daily_time_is_due_once_on_every_day_of_a_year(zone, expression):
    cron, dues = Cron(expression, zone), [at("2026-01-01T00:00")]
    for _ in range(366):
        dues.append(cron.after(dues[-1]))
    assert all(23 * 3600 <= later - sooner <= 25 * 3600 for sooner, later in pairwise(dues[1:]))


@pytest.mark.parametrize(
    ("catch_up", "now", "hours"),
    [
        ("none", "03:30", []),
        ("none", "03:01", [3]),
        ("last", "03:30", [3]),
        ("last", "03:00", [3]),
        ("all", "03:30", [1, 2, 3]),
    ],
)
async def test_downtime_is_caught_up_on_by_the_rule(past, catch_up, now, hours):
    await past.save("2026-06-01T00:30", "@hourly", catch_up=catch_up)
    for _ in range(2):
        await past.fire(at(f"2026-06-01T{now}"))
    assert await past.started() == [f"2026-06-01T0{hour}:00" for hour in hours]
    assert (await past.client.schedules())[0].next == datetime(2026, 6, 1, 4, tzinfo=UTC)


async def test_years_of_downtime_start_only_the_latest_hundred(past):
    await past.save("2016-01-01T00:00", "* * * * * *", catch_up="all")
    await Scheduler(past.storages[0]).fire(at("2026-01-01T00:00"))
    dues = sorted(run.correlation for run in (await past.client.runs(limit=1000)).runs)
    assert (len(set(dues)), dues[0], dues[-1]) == (100, "2025-12-31T23:58:21Z", "2026-01-01T00:00:00Z")


async def test_a_commit_whose_answer_is_lost_starts_no_second_run(past, monkeypatch):
    await past.save("2026-06-01T00:30", "@hourly")
    store = past.storages[0].store
    commit = store.commit

    async def unanswered(*arguments):
        await commit(*arguments)
        raise Unavailable("timed out")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(store, "commit", unanswered)
        await Scheduler(past.storages[0]).fire(at("2026-06-01T01:00"))
    await past.fire(at("2026-06-01T01:00"))
    assert await past.started() == ["2026-06-01T01:00"]


@pytest.mark.parametrize(
    ("overlap", "statuses", "skipped"),
    [
        ("skip", ["running"], "an earlier run had not ended"),
        ("queue", ["running", "waiting", "waiting"], "2 runs were queued already"),
        ("allow", ["running"] * 4, None),
    ],
)
async def test_overlap(past, monkeypatch, overlap, statuses, skipped):
    monkeypatch.setattr(scheduler, "MAX_QUEUED", 2)
    await past.save("2026-06-01T00:30", "@hourly", overlap=overlap)
    for hour in range(1, 5):
        await past.fire(at(f"2026-06-01T0{hour}:00"))
    assert [run.status for run in (await past.client.runs()).runs][::-1] == statuses
    assert (await past.client.schedules())[0].last.skipped == skipped


async def test_caught_up_runs_go_one_by_one_and_then_under_their_workflows_limit(tmp_path, past):
    limit = {"concurrency": {"limit": 1}, "output": "${{ input }}"}
    await past.client.publish(LINK | {"metadata": {"name": "link", **limit}})
    blocker = await past.client.start("link")
    given = {"day": "${{ string(due) }}", "at": "${{ due }}"}
    await past.save(
        "2026-06-01T00:30", "@hourly", workflow="link", overlap="skip", catch_up="all", input=given
    )
    await past.fire(at("2026-06-01T02:30"))
    async with cellmesh.open(tmp_path / "home") as client:
        second, first = (await client.runs(label="schedule:job")).runs
        assert "link runs 1 at a time" in (await client.get(first.id)).steps[0].why
        assert "its schedule runs 1 at a time" in (await client.get(second.id)).steps[0].why
        for run in (blocker, first, second):

            async def began(run=run):
                return (await client.get(run.id)).steps[0].state == "message"

            await until(began)
            await client.signal(run.id)
            ended = await client.wait(run.id, 60)
    assert ended.output == {"day": "2026-06-01T02:00:00Z", "at": "2026-06-01T02:00:00Z"}


async def test_the_text_of_due_is_on_the_schedules_clocks(tmp_path, past):
    await past.client.publish(QUICK | {"metadata": {"name": "echo", "output": "${{ input }}"}})
    expected = {
        "${{ due }}": "2026-10-01T00:00:00+02:00",
        "month ${{ string(due).substring(0, 7) }}": "month 2026-10",
        "${{ duration('1h') + due - duration('30m') }}": "2026-10-01T00:30:00+02:00",
        "${{ due.addMonths(1) }}": "2026-11-01T00:00:00+01:00",
        "${{ due.addMonths(-1, 'Europe/Berlin') }}": "2026-09-01T00:00:00+02:00",
        "${{ timestamp(int(due)) }}": "2026-09-30T22:00:00Z",
        "${{ cel.bind(t, timestamp(int(due)), [due == t, due <= t, due > t]) }}": [True, True, False],
        "${{ [due, timestamp(int(due))].distinct().size() }}": 1,
        "${{ [due.getHours(), due.getHours('Europe/Berlin')] }}": [22, 0],
        "due": "due",
        "{{ name }}": "{{ name }}",
        "${{ '{{ due }}' }}": "{{ due }}",
    }
    await past.save(
        "2026-09-15T00:00", "@monthly", workflow="echo", timezone="Europe/Berlin", input=[*expected]
    )
    await past.fire(at("2026-09-30T22:00"))
    async with cellmesh.open(tmp_path / "home") as client:
        [run] = (await client.runs()).runs
        assert run.correlation == "2026-09-30T22:00:00Z"
        assert (await client.wait(run.id, 60)).output == [*expected.values()]


async def test_saving_again_keeps_a_missed_time_unless_the_times_change(past):
    await past.save("2026-06-01T00:30", "@hourly")
    assert (await past.save("2026-06-01T02:30", "@hourly", input={"a": 1})).next.hour == 1
    assert (await past.save("2026-06-01T02:30", "5 * * * *")).next.hour == 3
    await past.client.remove_schedule("job")
    await past.fire(at("2026-06-02T00:00"))
    assert (await past.started(), await past.client.schedules()) == ([], [])


def day(hour):
    return datetime(2026, 6, 1, hour, tzinfo=UTC)


async def test_a_paused_schedule_starts_nothing_and_catches_up_on_nothing(past):
    await past.save("2020-06-01T00:30", "@yearly", catch_up="all")
    await past.client.pause_schedule("job")
    saved = await past.save("2020-06-01T00:40", "@monthly", catch_up="all")
    await past.fire(clock.now() // 1000)
    assert (saved.paused, saved.next) == (True, None)
    assert (await past.client.resume_schedule("job")).next > datetime.now(UTC)
    await past.fire(clock.now() // 1000)
    assert await past.started() == []


async def test_a_trigger_starts_one_run_for_a_key_and_waits_its_turn(past):
    saved = await past.client.save_schedule("job", "quick", "@yearly")
    first, same = await asyncio.gather(*(past.client.trigger_schedule("job", "k") for _ in range(2)))
    other = await past.client.trigger_schedule("job")
    assert first.id == same.id and (other.status, other.label) == ("waiting", "schedule:job")
    assert await past.client.schedules() == [saved]


async def test_a_time_has_one_run_among_the_clock_and_any_backfills(past, monkeypatch):
    monkeypatch.setattr(manual, "TIMES_AT_ONCE", 2)
    await past.save("2026-06-01T01:30", "@hourly", overlap="queue", catch_up="all")
    await past.fire(at("2026-06-01T02:00"))
    planned = await past.client.backfill_schedule("job", day(0), day(5), dry_run=True)
    assert [each.due.hour for each in planned if not each.skipped] == [0, 1, 3, 4]
    await asyncio.gather(
        *(LocalClient(each).backfill_schedule("job", day(0), day(5)) for each in past.storages)
    )
    store = past.storages[0].store
    await store.commit([DeletePrefix(keys.START_KEYS)])  # As retention will.
    await past.fire(at("2026-06-01T05:00"))
    assert all(each.skipped for each in await past.client.backfill_schedule("job", day(0), day(6)))
    assert await past.started() == [f"2026-06-01T0{hour}:00" for hour in range(6)]


async def test_a_backfill_queues_the_oldest_first_and_minds_a_run_that_has_no_key(past):
    await past.save("2026-06-02T00:30", "@hourly", overlap="skip")
    await past.client.start("quick", label="schedule:job", correlation="2026-06-01T00:00:00Z")
    old, *new = await past.client.backfill_schedule("job", day(0), day(9))
    assert old.skipped and [each.run for each in new] == sorted(each.run for each in new)


async def test_a_backfill_larger_than_the_queue_ends_and_takes_turns_with_the_clock(monkeypatch):
    monkeypatch.setattr(manual, "MAX_BACKLOG", 2)
    monkeypatch.setattr(scheduler, "MAX_QUEUED", 2)
    seen = []

    def note(due: str):
        seen.append(int(due[11:13]))

    slow = document("slow", go={"type": "skill", "skill": "note", "delay": "25m", "input": "${{ input }}"})
    async with testing.mesh(skills=[note], start="2026-06-01T11:30Z") as client:
        await client.publish(slow)
        await client.save_schedule("job", "slow", "@hourly", input={"due": "${{ due }}"}, overlap="queue")
        assert len(await client.backfill_schedule("job", day(0), day(6))) == 6
        await client.advance("4h")
    assert [hour for hour in seen if hour < 12] == list(range(6))
    assert seen.index(12) < seen.index(5) and 13 in seen


async def test_a_backfill_stops_at_the_limit_of_any_queue(past, monkeypatch):
    monkeypatch.setattr(queue_limit, "MAX_WAITING", 2)
    monkeypatch.setattr(queue_limit, "COUNTED_EVERY", 1)
    await past.save("2026-06-02T00:30", "@hourly", overlap="queue")
    with pytest.raises(cellmesh.Overloaded, match="before 2026-06-01T03:00:00Z have their runs"):
        await past.client.backfill_schedule("job", day(0), day(4))


async def test_a_backfill_refuses_the_future_and_times_whose_runs_may_be_deleted(past):
    await past.save("2026-06-01T00:30", "@hourly")
    await past.save("2026-06-01T04:30", "@hourly", "new")
    await past.storages[0].store.commit(
        [Put(DELETED_BEFORE, first_id_at(at("2026-06-01T03:00") * 1000).encode())]
    )
    for since, words in ((day(2), "retention"), (datetime.now(UTC) + timedelta(1), "in the past")):
        with pytest.raises(cellmesh.ClientError, match=words):
            await past.client.backfill_schedule("job", since)
    assert len(await past.client.backfill_schedule("job", day(3), day(4))) == 1
    assert len(await past.client.backfill_schedule("new", day(0), day(1))) == 1


async def test_an_embedded_cell_starts_what_is_due(tmp_path, past):
    await past.save("2020-06-01T00:30", "@yearly")
    async with cellmesh.open(tmp_path / "home") as client:
        await until(past.started)
        assert (await client.wait((await client.runs()).runs[0].id)).status == "completed"


async def test_a_restore_repeats_no_due_time_and_keeps_a_queued_run_queued(past):
    await past.save("2020-06-01T00:30", "@yearly", overlap="queue", catch_up="all")
    await past.fire(at("2022-01-01T00:00"))
    await recovery.recover(past.storages[0], print)
    await recovery.release(past.storages[0], None)
    await past.fire(clock.now() // 1000)
    assert [run.status for run in (await past.client.runs()).runs] == ["waiting", "running"]
    assert "restored" in (await past.client.schedules())[0].last.skipped


async def test_a_schedule_that_cannot_start_says_why_and_holds_up_no_other(past):
    await past.client.publish(document("strict", go={"type": "parallel"}))
    for name, workflow in (("a", "quick"), ("b", "strict"), ("c", "quick")):
        await past.save("2026-06-01T00:30", "@hourly", name, workflow)
    await past.client.publish(
        document("strict", metadata={"inputs": {"required": ["x"]}}, go={"type": "parallel"})
    )
    store = past.storages[0].store
    damaged = (await store.range("schedule/")).items[0]
    await store.commit([Put(damaged.key, b"{}")])
    with pytest.raises(StoreError, match="damaged"):
        await Scheduler(past.storages[0]).fire(at("2026-06-01T01:00"))
    await store.commit([Put(damaged.key, damaged.value)])
    _, strict, fine = await past.client.schedules()
    assert "does not fit strict" in strict.last.skipped and strict.next.hour == 2
    assert [run.id for run in (await past.client.runs()).runs] == [fine.last.run]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"cron": "61 * * * *"}, "cron"),
        ({"cron": "daily"}, "cron"),
        ({"cron": "0 0 31 2 *"}, "cron"),
        ({"cron": "0 0 */30 2 mon#5"}, "cron"),
        ({"timezone": "Paris"}, "timezone"),
        ({"timezone": "+99:00"}, "timezone"),
        ({"workflow": "absent"}, "workflow"),
        ({"input": {"a": "${{ now }}"}}, "input"),
        ({"input": {"a": "${{ due + }}"}}, "input"),
        ({"input": {"a": "{{ due }}"}}, "input"),
        ({"input": ["until ${due}"]}, "input"),
        ({"input": {"a": "{{ string(due).substring(0, 7) }}"}}, "input"),
        ({"input": "x" * 40_000}, "input"),
        ({"overlap": "never"}, "overlap"),
        ({"name": "a/b"}, "name"),
    ],
)
async def test_a_bad_schedule_is_refused(past, options, field):
    with pytest.raises(cellmesh.ClientError) as refusal:
        await past.client.save_schedule(**{"name": "job", "workflow": "quick", "cron": "@daily"} | options)
    assert refusal.value.field == field
    assert await past.client.schedules() == []


async def test_a_scheduled_run_is_its_tenants_and_has_no_initiator(tmp_path):
    async with served(tmp_path) as site:
        await site.local("shop").save_person("clerk")
        admin, reader = [await site.client(name, tenant="shop") for name in ("admin", "reader")]
        await admin.publish(QUICK)
        saved = await admin.acting_for("clerk").save_schedule("job", "quick", "@yearly")
        await Scheduler(site.storage).fire(int(saved.next.timestamp()))
        run = await reader.wait((await admin.schedules())[0].last.run)
        assert (run.status, run.caller, run.initiator) == ("completed", None, None)
        stranger = await site.client("stranger")
        assert ((await stranger.runs()).runs, await stranger.schedules()) == ([], [])


async def test_real_cells_start_each_due_time_once_through_kills_and_downtime(tmp_path):
    async with mesh(tmp_path) as cells:
        a, b = await cells.several("ab")
        await cells.client.publish(QUICK)
        saved = await cells.client.save_schedule(
            "job", "quick", "* * * * * *", overlap="queue", catch_up="all"
        )

        async def runs():
            return (await cells.client.runs(limit=1000)).runs

        async def more(count):
            wanted = len(await runs()) + count

            async def enough():
                return len(await runs()) >= wanted

            await until(enough)

        await more(2)
        a.kill()
        await more(1)
        b.kill()
        a.spawn()
        await more(3)
        await cells.client.remove_schedule("job")
        dues = sorted(
            [datetime.fromisoformat((await cells.finish(run.id)).correlation) for run in await runs()]
        )
        assert dues == [saved.next + timedelta(seconds=n) for n in range(len(dues))]
