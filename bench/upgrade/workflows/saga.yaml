cellmesh: 1
metadata: {name: saga}
nodes:
  hotel: {type: skill, skill: work, compensate: {type: skill, skill: flaky}}
  car: {type: skill, skill: work, compensate: {type: skill, skill: work, input: {slow: true}}}
  flight: {type: skill, skill: refuse}
edges: [{from: hotel, to: car}, {from: car, to: flight}]
