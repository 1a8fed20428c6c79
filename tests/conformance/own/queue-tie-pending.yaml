name: queue-tie-pending
about: Between equal shares, the queue with more pending goes first.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
      - name: b
steps:
  - {op: add_app, id: a, user: u, groups: [g], queue: root.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.b}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: '1'}}
  - {op: ask, app: b, prefix: b, count: 5, resources: {vcore: '1'}}
  - {op: add_node, id: n, resources: {vcore: '1'}}
  - {op: expect, allocations: {a: 0, b: 1}}
