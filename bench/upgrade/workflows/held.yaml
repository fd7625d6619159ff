cellmesh: 1
metadata: {name: held, output: "${{ nodes.call }}"}
nodes:
  call: {type: skill, skill: flaky, on_failure: hold}
