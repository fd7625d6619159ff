cellmesh: 1
metadata:
  name: fan_out
  output: ${{ nodes.each }}
nodes:
  each:
    type: parallel
    over: "[1, 2, 3, 4]"
    body:
      output: ${{ nodes.west }}
      nodes:
        west:
          type: skill
          skill: add
          input: {value: "${{ input.n }}", more: "${{ item }}"}
          placement: {topology: {zone: west}}
