cellmesh: 1
metadata:
  name: order
  description: Reserve, charge and ship. If a later step fails, the earlier ones are undone.
  inputs:
    type: object
    required: [item, country]
    properties:
      item: {type: string}
      country: {type: string}
      quantity: {type: integer, minimum: 1, default: 1}
  timeout: 1h
  output: ${{ nodes.ship }}
nodes:
  reserve:
    type: skill
    skill: reserve_stock
    input:
      order: ${{ run.id }}
      item: ${{ input.item }}
      quantity: ${{ input.quantity }}
    compensate:
      type: skill
      skill: release_stock
      input:
        order: ${{ run.id }}
  charge:
    type: skill
    skill: charge_card
    input:
      order: ${{ run.id }}
      amount: ${{ nodes.reserve.price }}
    retry: {attempts: 3, backoff: 2s}
    compensate:
      type: skill
      skill: refund_card
      # By the order, and not by `output`, which is null if nobody knows whether the charge went through.
      input:
        order: ${{ run.id }}
      retry: {attempts: 10, backoff: 5s}
  ship:
    type: skill
    skill: book_carrier
    input:
      order: ${{ run.id }}
      country: ${{ input.country }}
edges:
  - {from: reserve, to: charge}
  - {from: charge, to: ship}
