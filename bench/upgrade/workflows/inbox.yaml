cellmesh: 1
metadata: {name: inbox, output: "${{ [size(nodes.one.text), nodes.two.text] }}"}
nodes:
  go: {type: inbox, agent: desk, match: "message.text == 'go'"}
  one: {type: inbox, agent: desk}
  two: {type: inbox, agent: desk}
edges: [{from: go, to: one}, {from: one, to: two}]
