cellmesh: 1
metadata:
  name: nap
  output: ${{ nodes.after }}
nodes:
  before:
    type: skill
    skill: add
    input: {value: "${{ input.n }}", more: 2}
  after:
    type: skill
    skill: add
    delay: 8s # Long enough to park.
    input: {value: "${{ nodes.before }}", more: 20}
edges:
  - {from: before, to: after}
