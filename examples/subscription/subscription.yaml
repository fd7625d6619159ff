cellmesh: 1
metadata:
  name: subscription
  description: Bill a customer on the same day of each month, until they cancel.
  inputs:
    type: object
    required: [customer, first_bill]
    properties:
      customer: {type: string}
      first_bill: {type: string, format: date-time}
      plan: {enum: [basic, pro], default: basic}
      zone: {type: string, default: UTC}
  output:
    bills: ${{ nodes.life.state.bills }}
  defaults:
    retry: {attempts: 6, backoff: 2h, max_backoff: 1d}
  finally:
    timeout: 1h
    nodes:
      broken: {type: conditional, if: "run.status in ['failed', 'refused']"}
      alert:
        type: skill
        skill: alert
        input:
          text: "The subscription of ${{ input.customer }} has stopped: ${{ run.error }}"
        retry: {attempts: 5, backoff: 1m}
    edges:
      - {from: broken, to: alert, case: true}
nodes:
  life:
    type: climb
    state:
      plan: ${{ input.plan }}
      bills: 0
      cancelled: false
    until: state.cancelled
    body:
      nodes:
        request:
          type: inbox
          agent: subscription-${{ input.customer }}
          match: type(message) == map && (message.?cancel.orValue(false) == true || message.?plan.orValue('') in ['basic', 'pro'])
          # Counted from the first bill: a month after 28 February would be the 28th for ever.
          timeout: ${{ timestamp(input.first_bill).addMonths(state.bills, input.zone) }}
        bill:
          type: skill
          skill: charge
          input:
            customer: ${{ input.customer }}
            plan: ${{ state.plan }}
            due: ${{ timestamp(input.first_bill).addMonths(state.bills, input.zone) }}
      edges:
        - {from: request, to: bill, case: timeout}
      output:
        plan: ${{ nodes.?request.?plan.orValue(state.plan) }}
        bills: "${{ state.bills + (has(nodes.bill) ? 1 : 0) }}"
        cancelled: ${{ nodes.?request.?cancel.orValue(false) == true }}
