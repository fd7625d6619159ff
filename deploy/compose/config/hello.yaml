cellmesh: 1
metadata:
  name: hello
  output: ${{ nodes.greet }}
nodes:
  greet:
    type: skill
    skill: greet
    input: {name: mesh}
