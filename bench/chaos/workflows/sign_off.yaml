cellmesh: 1
metadata:
  name: sign_off
  output: ${{ nodes.book }}
nodes:
  ask:
    type: human_approval
    approvers: [clerk]
    form: {type: object, required: [n]}
  book:
    type: skill
    skill: add
    input: {value: "${{ nodes.ask.votes[0].answers.n }}", more: 5}
edges:
  - {from: ask, to: book}
