cellmesh: 1
metadata:
  name: hello
  description: Greets someone, and shouts if asked to.
  inputs:
    type: object
    properties:
      name: {type: string, default: world}
      loud: {type: boolean, default: false}
    additionalProperties: false
  output: ${{ nodes.reply }}
nodes:
  greet:
    type: skill
    skill: greet
    input:
      name: ${{ input.name }}
  loud: {type: conditional, if: input.loud}
  shout:
    type: skill
    skill: shout
    input:
      text: ${{ nodes.greet }}
  speak:
    type: skill
    skill: speak
    input:
      text: ${{ nodes.greet }}
  reply: {type: join, strategy: any}
edges:
  - {from: greet, to: loud}
  - {from: loud, to: shout, case: true}
  - {from: loud, to: speak, case: false}
  - {from: shout, to: reply}
  - {from: speak, to: reply}
