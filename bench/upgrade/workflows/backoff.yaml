cellmesh: 1
metadata: {name: backoff, output: "${{ nodes.call }}"}
nodes:
  call: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 40s}}
