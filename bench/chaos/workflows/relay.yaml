cellmesh: 1
metadata:
  name: relay
  output: ${{ nodes.anywhere }}
nodes:
  east:
    type: skill
    skill: add
    input: {value: "${{ input.n }}", more: 1}
    placement: {topology: {zone: east}}
  west:
    type: skill
    skill: add_on_a_thread
    input: {value: "${{ nodes.east }}", more: 10}
    placement: {topology: {zone: west}}
  anywhere:
    type: skill
    skill: add_at_the_second_try
    input: {value: "${{ nodes.west }}", more: 100}
    retry: {attempts: 2, backoff: 200ms}
edges:
  - {from: east, to: west}
  - {from: west, to: anywhere}
