cellmesh: 1
metadata:
  name: nightly
  description: Export a day's sales, sort them with a shell command, and load them into the warehouse.
  inputs:
    type: object
    required: [day]
    properties:
      day: {type: string, format: date}
      rows: {type: integer, minimum: 1, default: 2000000}
  output: "${{ nodes.report }}"
nodes:
  export:
    type: skill
    skill: export_sales
    input: {day: "${{ input.day }}", rows: "${{ input.rows }}"}
  sort:
    type: skill
    skill: sort_by_shop
    input: {sales: "${{ nodes.export }}"}
    timeout: 30m
  load:
    type: skill
    skill: load_sales
    input: {day: "${{ input.day }}", sales: "${{ nodes.sort }}"}
    heartbeat: 30s
    retry: {attempts: 3}
  report:
    type: skill
    skill: write_report
    input: {loaded: "${{ nodes.load }}"}
edges:
  - {from: export, to: sort}
  - {from: sort, to: load}
  - {from: load, to: report}
