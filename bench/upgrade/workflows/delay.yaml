cellmesh: 1
metadata: {name: delay, output: "${{ nodes.later }}"}
nodes:
  later: {type: skill, skill: work, input: {value: woke}, delay: 40s}
