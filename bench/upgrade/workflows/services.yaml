cellmesh: 1
metadata: {name: services, output: "${{ [nodes.get.text, nodes.read.rows] }}"}
nodes:
  put: {type: service_call, service: storage, op: put, input: {key: note, text: kept}, placement: &low {topology: {zone: low}}}
  write: {type: service_call, service: data, op: execute, sql: create table t as select 5 as n, placement: *low}
  answer: {type: inbox, link: true}
  get: {type: service_call, service: storage, op: get, input: {key: note}, placement: *low}
  read: {type: service_call, service: data, op: query, sql: select n from t, placement: *low}
edges:
  - {from: put, to: write}
  - {from: write, to: answer}
  - {from: answer, to: get}
  - {from: answer, to: read}
