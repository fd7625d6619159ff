cellmesh: 1
metadata: {name: link, output: "${{ nodes.answer }}"}
nodes:
  answer: {type: inbox, link: true}
