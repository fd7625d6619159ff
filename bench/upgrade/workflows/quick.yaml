cellmesh: 1
metadata: {name: quick, output: "${{ nodes.say }}"}
nodes:
  say: {type: skill, skill: work, input: {value: "${{ input }}"}}
