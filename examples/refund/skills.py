"""A table stands in for the shop's orders, and a folder for its payment provider."""

import json
from pathlib import Path

import cellmesh

PAID = {"A-7": 90, "B-2": 1200}


@cellmesh.skill
def assess_refund(order: str, amount: float) -> dict[str, object]:
    if order not in PAID:
        raise cellmesh.Rejected(f"there is no order {order}")
    loss = -0.2 if amount <= PAID[order] else -1
    return {"paid": PAID[order], "effects": {"customer": 0.6, "shop": loss}}


@cellmesh.skill
def pay_refund(order: str, amount: float) -> dict[str, object]:
    payment = {"order": order, "refunded": amount}
    # Every attempt has the same effect key, so a second one replaces the payment and does not add one.
    receipt = Path("payments", f"{cellmesh.context().effect_key}.json")
    receipt.parent.mkdir(exist_ok=True)
    receipt.write_text(json.dumps(payment))
    return payment
