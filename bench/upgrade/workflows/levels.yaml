cellmesh: 1
metadata:
  name: levels
  placement: {clearance: confidential}
  output: ${{ [nodes.hear, nodes.secret, nodes.near] }}
nodes:
  hear: {type: inbox, agent: vault}
  secret: {type: skill, skill: where, placement: {clearance: secret}}
  near: {type: skill, skill: where, placement: {topology: {zone: mid}}}
edges: [{from: hear, to: secret}, {from: hear, to: near}]
