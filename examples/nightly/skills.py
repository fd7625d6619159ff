import csv
import logging
import os
import random
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import cellmesh
from cellmesh import File

BATCH_BYTES = 256 * 1024
SHOPS = ("berlin", "lisbon", "oslo", "paris", "rome")

log = logging.getLogger("nightly")


@dataclass
class Loaded:
    day: date
    rows: int


@dataclass
class Report:
    rows: int
    revenue: Decimal
    by_shop: File


def warehouse() -> closing[sqlite3.Connection]:
    database = sqlite3.connect("warehouse.sqlite")
    database.execute("create table if not exists sales (day, shop, id, cents, primary key (day, shop, id))")
    return closing(database)


@cellmesh.skill
def export_sales(day: date, rows: int) -> File:
    """Stands in for the tills' export. The same day always gives the same sales."""
    chance, sales = random.Random(day.toordinal()), File.create(f"sales-{day}.csv")
    with sales.open("w") as out:
        for number in range(rows):
            out.write(f"{chance.choice(SHOPS)},{number:09},{chance.randrange(100, 20_000) / 100:.2f}\n")
    print(f"exported {rows:,} sales, {sales.size:,} bytes")
    return sales


@cellmesh.skill
def sort_by_shop(sales: File) -> File:
    """In the order of the table's key, which makes the load quicker. `sort` needs little memory."""
    ordered = File.create(f"sorted-{sales.name}")
    subprocess.run(["sort", "-o", ordered, sales], env=os.environ | {"LC_ALL": "C"}, check=True)
    return ordered


@cellmesh.skill
def load_sales(day: date, sales: File) -> Loaded:
    """The last heartbeat may be a little old, so loading a batch twice must do no harm."""
    context = cellmesh.context()
    done = context.last_heartbeat or {"offset": 0, "rows": 0}
    log.info("loading from row %d", done["rows"])
    with warehouse() as database, sales.open("rb") as lines:
        lines.seek(done["offset"])
        while batch := lines.readlines(BATCH_BYTES):
            rows = csv.reader(line.decode() for line in batch)
            with database:
                database.executemany(
                    "insert or replace into sales values (?, ?, ?, ?)",
                    [(str(day), shop, id, int(Decimal(price) * 100)) for shop, id, price in rows],
                )
            done = {"offset": lines.tell(), "rows": done["rows"] + len(batch)}
            context.heartbeat(done)
    return Loaded(day, done["rows"])


@cellmesh.skill
def write_report(loaded: Loaded) -> Report:
    with warehouse() as database:
        query = "select shop, count(*), sum(cents) from sales where day = ? group by shop"
        shops = [
            (shop, rows, Decimal(cents).scaleb(-2))
            for shop, rows, cents in database.execute(query, [str(loaded.day)])
        ]
    if (rows := sum(rows for _, rows, _ in shops)) != loaded.rows:
        raise cellmesh.Rejected(f"the warehouse has {rows:,} sales for {loaded.day}, not {loaded.rows:,}")
    by_shop = File.create(f"report-{loaded.day}.csv")
    with by_shop.open("w", newline="") as out:
        csv.writer(out).writerows([("shop", "sales", "revenue"), *shops])
    return Report(rows, sum((revenue for _, _, revenue in shops), Decimal(0)), by_shop)
