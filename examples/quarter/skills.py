import cellmesh


@cellmesh.skill
def check_order(order: str) -> dict[str, object]:
    if not order.startswith("A-"):
        raise cellmesh.Rejected(f"there is no order {order}")
    return {"returned": True}


@cellmesh.skill
def pay_refund(amount: float) -> dict[str, object]:
    return {"refunded": amount}
