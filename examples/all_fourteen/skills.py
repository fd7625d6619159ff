"""A price list stands in for three suppliers."""

import cellmesh

UNIT_PRICES = {"north": 330, "south": 280, "west": 300}


@cellmesh.skill
def quote(supplier: str, quantity: int) -> int:
    return UNIT_PRICES[supplier] * quantity


@cellmesh.skill
def counter_offer(price: int) -> int:
    return price * 95 // 100
