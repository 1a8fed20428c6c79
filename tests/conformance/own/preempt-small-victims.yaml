name: preempt-small-victims
about: Two small victims are found where the large one would break the guarantee.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: v
        resources:
          guaranteed:
            vcore: '3'
      - name: b
        resources:
          guaranteed:
            vcore: '4'
      properties:
        preemption.delay: 10s
steps:
  - {op: add_node, id: n, resources: {vcore: '7'}}
  - {op: add_app, id: v, user: u, groups: [g], queue: root.v}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.b}
  - {op: ask, app: v, prefix: two, count: 2, resources: {vcore: '2'}}
  - {op: wait, seconds: 1}
  - {op: ask, app: v, prefix: three, count: 1, resources: {vcore: '3'}}
  - {op: ask, app: b, prefix: b, count: 1, resources: {vcore: '4'}}
  - {op: wait, seconds: 15}
  - {op: expect, allocations: {b: 1}}
