controls:
  - name: two people approve large refunds
    workflow: refund
    when: input.amount > 500 && steps.exists(s, s.node == 'pay')
    require: >-
      votes.filter(v, v.vote == 'approved' && v.proof == 'signature' && v.voter != initiator).size() >= 2

  - name: approvers are not short-lived
    description: Nobody who voted is both added and removed within a week of the run.
    workflow: refund
    when: votes.size() > 0
    admin_within: 7d
    require: >-
      !votes.exists(v, ['add_person', 'remove_person'].all(act,
        admin.exists(a, a.act == act && a.subject == v.voter)))

  - name: every refund names who started it
    workflow: refund
    require: initiator != null

  - name: no operator overrides a step
    require: actions.all(a, !(a.action in ['supply', 'skip']))

  - name: only the reviewed document runs
    workflow: refund
    digests:
      - c00eb278a9756e34c8f521ae37af21eaa78a51fb019f9a3036809ca65de402ca  # cellmesh digest refund.yaml

  - name: only released code runs
    code: ["2026.1"]
