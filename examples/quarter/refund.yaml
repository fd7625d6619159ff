cellmesh: 1
metadata:
  name: refund
  inputs:
    type: object
    required: [order, amount]
    properties:
      order: {type: string}
      amount: {type: number}
nodes:
  check: {type: skill, skill: check_order, input: {order: "${{ input.order }}"}, on_failure: hold}
  large: {type: conditional, if: input.amount > 500}
  sign_off:
    type: human_approval
    approvers: [role:finance]
    two_person: true
    title: Refund ${{ input.amount }} for order ${{ input.order }}
  cleared: {type: join, strategy: any}
  pay: {type: skill, skill: pay_refund, input: {amount: "${{ input.amount }}"}}
edges:
  - {from: check, to: large}
  - {from: large, to: sign_off, case: true}
  - {from: large, to: cleared, case: false}
  - {from: sign_off, to: cleared}
  - {from: cleared, to: pay}
