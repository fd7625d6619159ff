cellmesh: 1
metadata:
  name: canary
  description: Release in the EU, watch it, then in the US. A region that stays unhealthy rolls all back.
  inputs:
    type: object
    required: [version]
    properties:
      version: {type: string}
  output:
    eu: ${{ nodes.watch_eu.state }}
    us: ${{ nodes.watch_us.state }}
nodes:
  deploy_eu: &deploy
    type: skill
    skill: deploy
    input:
      version: ${{ input.version }}
    placement: {topology: {region: eu}}
    compensate: {type: skill, skill: roll_back, retry: {attempts: 5}}   # Runs in the region of its step.
  watch_eu: &watch
    type: climb
    placement: {topology: {region: eu}}
    body:
      nodes:
        probe: {type: skill, skill: probe, timeout: 30s, retry: {attempts: 3}}
      output: ${{ nodes.probe }}
    until: state.error_rate < 0.01
    every: 300ms   # So that the example is quick. A real release would wait a minute.
    max_iterations: 5
  deploy_us:
    <<: *deploy
    placement: {topology: {region: us}}
  watch_us:
    <<: *watch
    placement: {topology: {region: us}}
edges:
  - {from: deploy_eu, to: watch_eu}
  - {from: watch_eu, to: deploy_us}
  - {from: deploy_us, to: watch_us}
