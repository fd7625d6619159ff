cellmesh: 1
metadata:
  name: cargo
  output: ${{ nodes.east }}
nodes:
  make:
    type: skill
    skill: make_text
    input: {value: "${{ input.n }}"}
  west:
    type: skill
    skill: write_file
    input: {text: "${{ nodes.make }}"}
    placement: {topology: {zone: west}}
    # The skill's own write may find the disk full. The cell's fetch for the next step needs no `retry`.
    retry: {attempts: 30, backoff: 500ms, max_backoff: 2s, only: [OSError]}
  east:
    type: skill
    skill: read_file
    input: {file: "${{ nodes.west }}", value: "${{ input.n }}", more: 3}
    placement: {topology: {zone: east}}
edges:
  - {from: make, to: west}
  - {from: west, to: east}
