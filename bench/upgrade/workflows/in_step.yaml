cellmesh: 1
metadata: {name: in_step, output: "${{ [nodes.first, nodes.second / 2] }}"}
nodes:
  first: {type: skill, skill: work, input: {value: "${{ input }}"}}
  second: {type: skill, skill: work, input: {value: 7, slow: true}}
edges: [{from: first, to: second}]
