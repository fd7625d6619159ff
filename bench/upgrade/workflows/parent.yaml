cellmesh: 1
metadata: {name: parent, output: "${{ [nodes.first, nodes.second] }}"}
nodes:
  first: {type: subgraph, workflow: link.yaml}
  second: {type: subgraph, workflow: quick.yaml, input: "${{ nodes.first }}"}
edges: [{from: first, to: second}]
