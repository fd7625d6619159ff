cellmesh: 1
metadata: {name: loop, output: "${{ nodes.sum.state }}"}
nodes:
  sum:
    type: climb
    state: 0
    max_iterations: 5
    until: state >= 10
    body: {output: "${{ state + nodes.hear }}", nodes: {hear: {type: inbox, agent: till}}}
