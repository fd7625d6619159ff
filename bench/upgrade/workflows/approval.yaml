cellmesh: 1
metadata: {name: approval, output: "${{ nodes.review.votes.map(v, v.voter) }}"}
nodes:
  review:
    type: human_approval
    approvers: [role:finance]
    two_person: true
    proof: signature
    title: Pay ${{ input }}
    timeout: 2d
