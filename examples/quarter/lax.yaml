# The same name, and no approval.
cellmesh: 1
metadata: {name: refund}
nodes:
  pay: {type: skill, skill: pay_refund, input: {amount: "${{ input.amount }}"}}
