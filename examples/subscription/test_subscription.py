import calendar
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

import cellmesh
from cellmesh import testing

DOCUMENT = Path(__file__).with_name("subscription.yaml")
PARIS = ZoneInfo("Europe/Paris")
FIRST_BILL = "2030-01-31T09:00:00+01:00"
INBOX = "subscription-c1"


@pytest.fixture
def shop():
    """A subscription that has just begun. Its charges raise what is put in `troubles`, one for each try."""
    shop = SimpleNamespace(charges=[], alerts=[], troubles=[])

    def charge(customer: str, plan: str, due: datetime):
        if shop.troubles:
            raise shop.troubles.pop(0)
        shop.charges.append((due.astimezone(PARIS), plan))

    def alert(text: str):
        shop.alerts.append(text)

    with testing.mesh(skills=[charge, alert], start="2030-01-30T00:00Z") as shop.mesh:
        given = {"customer": "c1", "first_bill": FIRST_BILL, "zone": "Europe/Paris"}
        shop.run = shop.mesh.start(DOCUMENT, given).id
        yield shop


def bills(shop):
    return [f"{due:%m-%d} {plan}" for due, plan in shop.charges]


def test_it_bills_on_the_31st_or_the_last_day_for_ten_years(shop):
    shop.mesh.advance("2035-01-15T00:00Z")
    shop.mesh.send(INBOX, {"plan": "pro"})
    shop.mesh.advance("2040-01-15T00:00Z")
    shop.mesh.send(INBOX, {"cancel": True})

    assert shop.mesh.wait(shop.run).output == {"bills": 120}
    expected = [
        (datetime(year, month, calendar.monthrange(year, month)[1], 9, tzinfo=PARIS), plan)
        for years, plan in ((range(2030, 2035), "basic"), (range(2035, 2040), "pro"))
        for year in years
        for month in range(1, 13)
    ]
    assert shop.charges == expected
    completed = [each for each in shop.mesh.journal(shop.run) if each.kind == "completed"]
    charged = [each for each in completed if each.path[-1][0] == "bill"]
    assert [each.time for each in charged] == [due for due, _ in expected]
    assert shop.alerts == []
    assert shop.mesh.verify(shop.run).verdict == "mocked"


def test_it_catches_up_after_an_outage_in_the_order_of_events(shop):
    shop.mesh.stop_cell()
    shop.mesh.advance("2030-03-15T00:00Z")
    shop.mesh.send(INBOX, {"plan": "pro"})
    shop.mesh.advance("2030-05-15T00:00Z")
    shop.mesh.send(INBOX, {"cancel": True})
    shop.mesh.advance("60d")
    assert bills(shop) == []

    shop.mesh.start_cell()
    assert bills(shop) == ["01-31 basic", "02-28 basic", "03-31 pro", "04-30 pro"]
    assert shop.mesh.get(shop.run).status == "completed"


def test_requests_count_while_a_charge_is_retried_and_nonsense_does_not(shop):
    shop.troubles += [cellmesh.Transient("the bank is away")] * 3
    shop.mesh.advance(FIRST_BILL)
    for message in ("cancel", {"plan": "gold"}, {"plan": "pro"}):
        shop.mesh.send(INBOX, message)
    shop.mesh.advance("2030-03-01T00:00Z")
    assert bills(shop) == ["01-31 basic", "02-28 pro"]


def test_a_failure_alerts_once(shop):
    shop.troubles.append(cellmesh.Rejected("the card has expired"))
    assert shop.mesh.wait(shop.run).status == "failed"
    [text] = shop.alerts
    assert "c1" in text and "the card has expired" in text


def test_an_operator_may_end_it_without_an_alert(shop):
    shop.mesh.advance("10d")
    shop.mesh.cancel(shop.run)
    assert shop.mesh.wait(shop.run).status == "cancelled"
    assert (bills(shop), shop.alerts) == (["01-31 basic"], [])
