"""The table and the page of a period, and an unpacked export."""

import csv
import hashlib
import io
import json
import time

import pytest

from cellmesh.cli.commands.audit import Asked, _period
from cellmesh.coordinator.audit.period_page import PeriodPage
from cellmesh.coordinator.audit.review import Period, Row, Standing
from cellmesh.coordinator.audit.run_table import MAX_CELL, CsvTable
from cellmesh.coordinator.audit.timeline import MAX_ROWS
from cellmesh.coordinator.core.ids import run_id
from cellmesh.dsl.durations import DAY
from tests.support.cli import Cli
from tests.support.exports import export_of, record, reviewed
from tests.support.journals import NOW, write_bundle
from tests.support.plays import KEYS, awaiting_votes, refunded

EVIL = "=1+1</td><script>alert(1)</script>"
IDS = [run_id(NOW, bytes([number] * 10)) for number in range(3)]
AUDIT = ("audit", "all.export", "--root", "root.pub")


@pytest.fixture
def cli(tmp_path):
    whole, hidden = refunded(run=IDS[0], label=EVIL), refunded(run=IDS[1])
    bundles = (
        whole.bundle(),
        write_bundle([hidden.journal.redacting([0])]),
        awaiting_votes(run=IDS[2]).bundle(),
    )
    (tmp_path / "all.export").write_bytes(export_of(*bundles, records=[record("add_person", EVIL, NOW)]))
    (tmp_path / "root.pub").write_text(KEYS.public_file)
    control = {"name": EVIL, "description": EVIL, "require": f"input.amount < 500 || '{EVIL}' == ''"}
    (tmp_path / "controls.json").write_text(json.dumps({"controls": [control]}))
    return Cli(tmp_path)


def cell(text, delimiter=","):
    line = CsvTable(["own"]).row(Row(run="r", record=Standing.COMPLETE, columns={"own": text})).decode()
    return next(csv.reader(io.StringIO(line, newline=""), delimiter=delimiter))[-1]


@pytest.mark.parametrize(
    "text",
    ["=1+1", "+1", "-2+3", "@SUM(A1)", " =x", "\uff1dx", "007", "1e5", "1-2", "3/4", "12345678901234567",
     "TRUE", "Jan 5", "5 Jan 2026", "SEPT2", "10:30 PM", "2026-01-02T10:00:00Z", "'quoted", "#N/A"],
)  # fmt: skip
def test_a_spreadsheet_takes_text_for_text(text):
    assert cell(text) == f"'{text}"


def test_other_cells_stay_as_they_are():
    kept = ["A-7", "4711", 'a "b", c', "two\nlines", "Zoë 東京", "x@example.org", "May", "#4711"]
    assert [cell(text) for text in kept] == kept
    assert [cell(value) for value in (-5, 1.5, True, None, [1])] == ["-5", "1.5", "true", "", "[1]"]
    assert (cell("a;=1+1", ";"), cell("a\t=1")) == ("'=1+1", "a\t'=1")
    assert len(cell("x" * 100_000)) == MAX_CELL + 1


def test_the_table_and_the_page(cli, tmp_path):
    options = ("--controls", "controls.json", "--column", "amount=input.amount", "--report", "page.html")
    found = cli.json(*AUDIT, *options, "--table", "runs.json", status=1)
    assert (found["verdict"], found["period"]["runs"]) == ("breached", 3)
    first, hidden, live = json.loads((tmp_path / "runs.json").read_text())
    assert (first["label"], first["amount"], first["breaches"]) == (EVIL, 900, {EVIL: "the rule is false"})
    assert (first["started"], first["approved_by"]) == ("2023-11-14T22:13:20Z", ["treasurer", "controller"])
    assert (hidden["record"], hidden["amount"]) == ("redacted", None)
    assert hidden["unknown"] == {"amount": "the input is redacted"}
    assert (live["status"], live["ended"], list(live["unjudged"])) == ("live", None, [EVIL])
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;") >= 6
    assert hashlib.sha256((tmp_path / "all.export").read_bytes()).hexdigest() in page
    assert "1 run breached a control. 2 runs could not be judged." in page

    said = cli(*AUDIT, "--table", "runs.csv", "--from", "2023-11-14T23:00").stdout
    assert "The period from 2023-11-14 23:00:00 UTC has 1 run." in said
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [(row["run"], row["started"]) for row in csv.DictReader(file)] == [
            (IDS[2], "2023-11-14 22:13:20")
        ]
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in ("runs.csv", "page.html")} == {0o600}


def test_a_date_is_in_utc_wherever_the_auditor_is(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        found = _period(Asked(begin="1970-01-02", until="1970-01-03T01:00+01:00"))
    time.tzset()
    assert found == Period(DAY, 2 * DAY)


def test_an_export_that_is_cut_short_gives_no_table_and_no_good_page(cli, tmp_path):
    (tmp_path / "all.export").write_bytes((tmp_path / "all.export").read_bytes()[:-3])
    assert "not written" in cli(*AUDIT, "--table", "runs.csv", "--report", "page.html", status=1).stderr
    assert not (tmp_path / "runs.csv").exists()
    assert "cannot be relied on" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--from 2026-04-01 --until 2026-01-01", "must be before"),
        ("--from 01/02/2026", "takes a time such as"),
        ("--since 2026-01-01", "--from takes a date"),
        ("--table runs.xlsx", "ends in .csv or .json"),
        ("--report all.export", "would be overwritten"),
        ("--controls controls.json --table controls.json", "would be overwritten"),
        ("--table t.csv --column x=inptu.amount", "did you mean 'input'"),
        ("--table t.csv --column status=status", "already"),
    ],
)
def test_a_wrong_call_is_refused(cli, options, words):
    assert words in cli(*AUDIT, *options.split(), status=2).stderr


def test_the_page_keeps_few_rows_and_a_late_breach_is_among_them():
    page = PeriodPage((), ())
    for number in range(MAX_ROWS + 5):
        page.see(
            Row(run=f"run-{number}", record=Standing.COMPLETE, workflow=str(number), documents=[str(number)])
        )
    page.see(Row(run="late", record=Standing.COMPLETE, breaches={"rule": "why"}))
    text = page.page(reviewed(export_of()), b"")
    assert ">late<" in text and f"run-{MAX_ROWS}<" not in text
    assert f"first {MAX_ROWS} of {MAX_ROWS + 5}" in text and "(all others)" in text


def test_an_export_unpacks_into_json_and_bundles_that_verify(cli, tmp_path):
    assert cli.json("unpack", "all.export", "-o", "out")["runs"] == 3

    def lines(name):
        return [json.loads(line) for line in (tmp_path / "out" / name).read_text().splitlines()]

    start, *rest = lines(f"runs/{IDS[0]}.jsonl")
    assert (start["payload"]["amount"], start["detail"]["label"], rest[-1]["kind"]) == (900, EVIL, "seal")
    assert lines(f"documents/{start['detail']['digest']}.json")[0]["document"]["metadata"]["name"] == "refund"
    assert [entry["seq"] for entry in lines(f"runs/{IDS[1]}.jsonl") if entry["redacted"]] == [0]
    assert (lines("admin.jsonl")[0]["subject"], lines("ledger.jsonl")[0]["kind"]) == (EVIL, "admin")
    cli("verify", f"out/bundles/{IDS[0]}.bundle", "--root", "root.pub")
    assert cli.json("unpack", f"out/bundles/{IDS[0]}.bundle", "-o", "one")["runs"] == 1
    assert "not an empty folder" in cli("unpack", "all.export", "-o", "out", status=2).stderr


def test_unpacking_goes_on_past_a_bad_bundle_and_stays_in_its_folder(cli, tmp_path):
    good, damaged = refunded(run=IDS[0]).bundle(), refunded(run=IDS[1]).bundle()[:-1]
    (tmp_path / "all.export").write_bytes(export_of(refunded(run="../../up").bundle(), damaged, good, good))
    found = cli.json("unpack", "all.export", "-o", "out", status=1)
    assert (found["runs"], len(found["problems"])) == (1, 3)
    assert [file.stem for file in tmp_path.rglob("*.bundle")] == [IDS[0]]
    assert [file.stem for file in (tmp_path / "out/runs").iterdir()] == [IDS[0]]
