cellmesh: 1
metadata:
  name: parent
  output: ${{ nodes.east }}
nodes:
  child:
    type: subgraph
    workflow: relay.yaml
    input: {n: "${{ input.n }}"}
  east:
    type: skill
    skill: add
    input: {value: "${{ nodes.child }}", more: 1000}
    placement: {topology: {zone: east}}
edges:
  - {from: child, to: east}
