cellmesh: 1
metadata: {name: paused, output: "${{ nodes.say }}"}
nodes:
  answer: {type: inbox, link: true}
  say: {type: skill, skill: work, input: {value: "${{ nodes.answer }}"}}
edges: [{from: answer, to: say}]
