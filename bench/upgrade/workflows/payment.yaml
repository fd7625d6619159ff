cellmesh: 1
metadata: {name: payment, output: "${{ nodes.pay }}"}
nodes:
  pay: {type: skill, skill: work, input: {value: paid, slow: true}, on_crash: hold}
