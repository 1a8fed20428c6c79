name: apps-fair-without-guarantee
about: With no guarantee, a fair leaf compares its applications' bare amounts.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
        properties:
          application.sort.policy: fair
steps:
  - {op: add_node, id: n, resources: {vcore: '10', memory: 100Gi}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.a}
  - {op: ask, app: a, prefix: a0, count: 1, resources: {vcore: '1', memory: 10Gi}}
  - {op: ask, app: b, prefix: b0, count: 1, resources: {vcore: '8', memory: 1Gi}}
  - {op: drain_node, id: n}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: '1', memory: 1Gi}}
  - {op: ask, app: b, prefix: b, count: 1, resources: {vcore: '1', memory: 1Gi}}
  - {op: undrain_node, id: n}
  - {op: expect, allocations: {a: 1, b: 2}}
