import json
from pathlib import Path
from typing import Annotated

import cellmesh

ORDERS = {"A-7": {"item": "lamp", "paid": 90, "status": "delivered"}}


@cellmesh.skill
def find_order(order: Annotated[str, "Such as A-7"]) -> dict[str, object]:
    """Look an order up by its number."""
    if order not in ORDERS:
        raise cellmesh.Rejected(f"there is no order {order}")
    return {"order": order, **ORDERS[order]}


@cellmesh.skill
def refund(order: str, amount: float) -> dict[str, object]:
    """Pay a customer back for an order, up to what they paid."""
    paid = {"order": order, "refunded": amount}
    _write_once("payments", paid)
    return paid


@cellmesh.skill
def say(customer: str, text: str) -> None:
    _write_once("replies", {"to": customer, "text": text})


def _write_once(folder: str, value: object) -> None:
    """Under the effect key, so that a step which is repeated after a crash writes the same file."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{cellmesh.context().effect_key}.json").write_text(json.dumps(value))
