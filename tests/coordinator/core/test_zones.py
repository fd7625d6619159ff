"""A release of tzdata changes what a run computes from then on, and nothing that it has computed."""

import base64
import json

import pytest

from cellmesh import testing
from cellmesh.coordinator.core.zones import Zone
from cellmesh.dsl.expr import zones
from cellmesh.journal.records import Kind, Record
from tests.support.plays import Play, at

PARIS, TOKYO = zones.installed("Europe/Paris"), zones.installed("Asia/Tokyo")
MORNING = "timestamp('2030-01-01T09:00', input.zone)"
DAILY = {
    "cellmesh": 1,
    "metadata": {"name": "daily", "timeout": "${{ timestamp('2031-01-01', 'America/Lima') }}"},
    "nodes": {
        "days": {
            "type": "climb",
            "until": "iteration == 4",
            "body": {
                "nodes": {
                    "bill": {
                        "type": "skill",
                        "skill": "bill",
                        "delay": f"${{{{ {MORNING}.addDays(iteration, input.zone) }}}}",
                        "input": {"at": "${{ now }}"},
                    }
                }
            },
        }
    },
}
HOUR = """
cellmesh: 1
metadata: {name: hour, output: "${{ now.getHours(nodes.asked) }}"}
nodes:
  asked: {type: inbox, agent: desk, match: "now.getHours(message) >= 0"}
"""


@pytest.fixture
def install(monkeypatch):
    def install(release, rules):
        monkeypatch.setattr(zones, "installed", rules.get)
        monkeypatch.setattr(zones, "installed_release", lambda: release)

    return install


async def test_a_wait_keeps_its_moment_and_the_next_follows_the_new_law(install):
    billed = []

    def bill(at: str):
        billed.append(at)

    install("2030a", {"Europe/Paris": PARIS, "America/Lima": PARIS})
    async with testing.mesh(skills=[bill], start="2030-01-01T12:00Z") as mesh:
        run = await mesh.start(DAILY, {"zone": "Europe/Paris"})
        for day, release, rules in ((2, "2030b", TOKYO), (3, "2030a", PARIS)):
            await mesh.advance(f"2030-01-0{day}T12:00Z")
            await mesh.stop_cell()
            install(release, {"Europe/Paris": rules})
            await mesh.start_cell()
        assert (await mesh.wait(run.id)).status == "completed"
        assert [each[8:13] for each in billed] == ["02T08", "03T08", "04T00", "05T00"]
        install("2040a", {})
        assert (await mesh.verify(run.id)).verdict == "mocked"


def asked(zone):
    play = Play(HOUR)
    return play.apply(Record(Kind.MESSAGE, play.now, at("asked"), 1, payload=json.dumps(zone).encode()))


def test_the_auditor_is_told_of_rules_that_are_not_its_own(install):
    play = asked("Europe/Paris")
    assert play.core.ending.output == 23
    for rules, relies in ((PARIS, False), (TOKYO, True), (None, True)):
        install("2040a", {"Europe/Paris": rules})
        report = play.verdict()
        assert (report.verdict, "zone" in [each.about for each in report.on_word]) == ("complete", relies)


def test_a_name_that_was_no_zone_stays_none_in_a_replay(install):
    play = asked("Europe/Utopia")
    install("2040a", {"Europe/Utopia": PARIS})
    assert (play.core.verdict, play.verdict().verdict) == ("failed", "complete")


@pytest.mark.parametrize("rules", [b"", PARIS[:-1], PARIS[:200]], ids=len)
def test_damaged_rules_are_invalid(rules):
    play = Play(HOUR)
    zone = {"name": "Europe/Paris", "release": "2030a", "rules": base64.b64encode(rules).decode()}
    seq = play.forge(Record(Kind.ZONE, play.now, payload=json.dumps(zone).encode()))
    assert play.verdict().problem.seq == seq


def test_rules_change_only_while_the_run_is_at_rest():
    play = Play(HOUR, until=(Kind.SEAL, None))
    play.apply(Record(Kind.MESSAGE, play.now, at("asked"), 1, payload=b'"Europe/Paris"'))
    seq = play.forge(Zone("Europe/Paris", "2040a", TOKYO).record(play.now))
    assert play.verdict().problem.seq == seq
