cellmesh: 1
metadata: {name: single, output: "${{ nodes.say }}", concurrency: {limit: 1, key: input.account}}
nodes:
  say: {type: skill, skill: work, input: {value: "${{ input.turn }}", slow: true}}
