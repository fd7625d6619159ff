cellmesh: 1
metadata:
  name: purchase
  description: From a purchase request to a filed order, with each of the fourteen node types.
  inputs:
    type: object
    required: [request]
  output: ${{ nodes.file }}
nodes:
  complete:
    type: contract
    clauses:
      - {name: says what is needed, check: size(input.request) >= 10}
  read:
    type: agent
    model: default
    system: You turn purchase requests into an item and a quantity.
    prompt: ${{ input.request }}
    output_schema:
      type: object
      required: [item, quantity]
      properties:
        item: {type: string}
        quantity: {type: integer, minimum: 1}
  quotes:
    type: parallel
    over: '["north", "south", "west"]'
    body:
      nodes:
        ask:
          type: skill
          skill: quote
          input:
            supplier: ${{ item }}
            quantity: ${{ nodes.read.value.quantity }}
      output: ${{ nodes.ask }}
  market:
    type: consensus
    method: median
    answers: ${{ nodes.quotes }}
  haggle:
    type: climb
    state: ${{ nodes.quotes[0] }}
    until: state <= nodes.market.answer
    max_iterations: 5
    body:
      nodes:
        counter:
          type: skill
          skill: counter_offer
          input:
            price: ${{ state }}
      output: ${{ nodes.counter }}
  worthwhile:
    type: gate
    effects:
      team: 0.6
      budget: "${{ nodes.haggle.state > 10000 ? -1 : -0.2 }}"
  large: {type: conditional, if: nodes.haggle.state > 1000}
  sign_off:
    type: human_approval
    approvers: [role:purchasing]
    title: Buy ${{ nodes.read.value.quantity }} of ${{ nodes.read.value.item }} for ${{ nodes.haggle.state }}
    timeout: 3d
  cleared: {type: join, strategy: any}
  confirmed:
    type: inbox
    agent: purchasing
    match: message.?item.orValue("") == nodes.read.value.item
    timeout: 5d
  stamp:
    type: tool
    tool: time.get_current_time
    input: {timezone: UTC}
  file:
    type: subgraph
    workflow: file_order.yaml
    input:
      number: ${{ nodes.confirmed.number }}
      price: ${{ nodes.haggle.state }}
      time: ${{ nodes.stamp.datetime }}
  count:
    type: service_call
    service: metrics
    op: count
    input: {name: purchases}
edges:
  - {from: complete, to: read}
  - {from: read, to: quotes}
  - {from: quotes, to: market}
  - {from: market, to: haggle}
  - {from: haggle, to: worthwhile}
  - {from: worthwhile, to: large}
  - {from: large, to: sign_off, case: true}
  - {from: large, to: cleared, case: false}
  - {from: sign_off, to: cleared}
  - {from: cleared, to: confirmed}
  - {from: confirmed, to: stamp}
  - {from: stamp, to: file}
  - {from: file, to: count}
