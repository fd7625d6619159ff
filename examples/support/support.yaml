cellmesh: 1
metadata:
  name: support
  description: Chat with one customer. The agent looks orders up by itself, and refunds only what a person approves.
  inputs:
    type: object
    required: [customer]
    properties:
      customer: {type: string}
  output: ${{ nodes.chat.state.messages }}
  budget: {tokens: 200000, cost: 0.5}
nodes:
  chat:
    type: climb
    state: {messages: [], open: true}
    until: "!state.open"
    body:
      nodes:
        hear:
          type: inbox
          agent: support-${{ input.customer }}
          match: type(message) == string
          timeout: 3d
        answer:
          type: agent
          model: default
          system: You answer for a shop. Look an order up before you say anything about it.
          messages: ${{ state.messages }}
          prompt: ${{ nodes.hear }}
          skills: [find_order, refund]
          approve:
            calls: [refund]
            approvers: [role:support]
            title: Refund for ${{ input.customer }}
            timeout: 1d
          retry: {attempts: 3}
        say:
          type: skill
          skill: say
          input: {customer: "${{ input.customer }}", text: "${{ nodes.answer.text }}"}
        heard: {type: join, strategy: any}
      edges:
        - {from: hear, to: answer}
        - {from: answer, to: say}
        - {from: say, to: heard}
        - {from: hear, to: heard, case: timeout}
      output:
        messages: ${{ nodes.?answer.messages.orValue(state.messages) }}
        open: ${{ nodes.?hear.orValue('bye') != 'bye' }}
