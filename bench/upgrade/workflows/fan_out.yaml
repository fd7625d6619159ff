cellmesh: 1
metadata: {name: fan_out, output: "${{ nodes.each }}"}
nodes:
  each:
    type: parallel
    over: input
    max_concurrency: 3
    body:
      output: ${{ nodes.item }}
      nodes:
        item: {type: skill, skill: work, input: {value: "${{ item * 2 }}", slow: "${{ index >= 5 }}"}}
