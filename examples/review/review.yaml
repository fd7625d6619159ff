cellmesh: 1
metadata:
  name: review
  description: One agent writes a release note and three judge it, until most of them accept it.
  inputs:
    type: object
    required: [change]
    properties:
      change: {type: string}
  output:
    note: ${{ nodes.rounds.state.draft }}
    rounds: ${{ nodes.rounds.iterations }}
nodes:
  rounds:
    type: climb
    state: {draft: "", verdict: revise, advice: Write a first draft.}
    until: state.verdict == "accept"
    max_iterations: 4
    budget: {tokens: 40000}
    body:
      nodes:
        write:
          type: agent
          model: default
          system: You write release notes of two or three sentences.
          prompt: |
            The change: ${{ input.change }}
            Your last draft: ${{ state.draft }}
            The reviewers say: ${{ state.advice }}
          retry: {attempts: 3}
        panel:
          type: consensus
          method: majority
          key: answer.verdict
          agents:
            accuracy: &reviewer
              model: default
              system: You review a release note. Accept it only if all that it says is true of the change.
              prompt: |
                The change: ${{ input.change }}
                The note: ${{ nodes.write.text }}
              output_schema:
                type: object
                required: [verdict, advice]
                properties:
                  verdict: {enum: [accept, revise]}
                  advice: {type: string}
              retry: {attempts: 3}
            clarity:
              <<: *reviewer
              system: You review a release note. Accept it only if a new user would understand it.
            upgrade:
              <<: *reviewer
              system: You review a release note. Accept it only if it says what users have to do.
      edges:
        - {from: write, to: panel}
      output:
        draft: ${{ nodes.write.text }}
        verdict: ${{ nodes.panel.answer.verdict }}
        advice: ${{ nodes.panel.answer.advice }}
