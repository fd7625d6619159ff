cellmesh: 1
metadata:
  name: letter
  output: ${{ nodes.read }}
nodes:
  wait:
    type: inbox
    agent: reader-${{ input.n }}
  read:
    type: skill
    skill: add_on_a_thread
    input: {value: "${{ nodes.wait.n }}", more: 3}
edges:
  - {from: wait, to: read}
