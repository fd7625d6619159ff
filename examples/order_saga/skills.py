"""One SQLite file stands in for a warehouse, a card processor and a carrier. Each skill is safe to repeat."""

import sqlite3
from contextlib import closing

import cellmesh

PRICES = {"lamp": 40, "desk": 250}
SERVED = {"DE", "FR", "NL"}


def _book(order: str, step: str, state: str) -> None:
    with closing(sqlite3.connect("shop.sqlite")) as shop, shop:
        shop.execute("create table if not exists bookings (id, step, state, primary key (id, step))")
        shop.execute("replace into bookings values (?, ?, ?)", (order, step, state))
    print(f"{step}: {state}")


@cellmesh.skill
def reserve_stock(order: str, item: str, quantity: int) -> dict[str, int]:
    if item not in PRICES:
        raise cellmesh.Rejected(f"the shop does not sell {item}")
    _book(order, "stock", "reserved")
    return {"price": PRICES[item] * quantity}


@cellmesh.skill
def release_stock(order: str) -> None:
    _book(order, "stock", "released")


@cellmesh.skill
def charge_card(order: str, amount: int) -> None:
    _book(order, "card", f"charged {amount}")


@cellmesh.skill
def refund_card(order: str) -> None:
    _book(order, "card", "refunded")


@cellmesh.skill
def book_carrier(order: str, country: str) -> dict[str, str]:
    if country not in SERVED:
        raise cellmesh.Rejected(f"no carrier delivers to {country}")
    _book(order, "parcel", "booked")
    return {"tracking": f"{country}-{order[-8:]}"}
