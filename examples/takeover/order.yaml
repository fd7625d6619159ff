cellmesh: 1
metadata:
  name: order
  output: ${{ [nodes.charge, nodes.pack, nodes.ship] }}
nodes:
  charge: {type: skill, skill: charge}
  pack: {type: skill, skill: pack}
  ship: {type: skill, skill: ship}
edges:
  - {from: charge, to: pack}
  - {from: pack, to: ship}
