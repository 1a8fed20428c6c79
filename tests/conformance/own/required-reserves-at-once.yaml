name: required-reserves-at-once
about: An ask that needs one node reserves it with no delay.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
steps:
  - {op: add_node, id: n, resources: {vcore: '4'}}
  - {op: add_app, id: hog, user: u, groups: [g], queue: root.a}
  - {op: add_app, id: ds, user: u, groups: [g], queue: root.a}
  - {op: ask, app: hog, prefix: hog, count: 3, resources: {vcore: '1'}, priority: 10}
  - {op: ask, app: ds, prefix: ds, count: 1, resources: {vcore: '2'}, required_node: n}
  - {op: ask, app: hog, prefix: more, count: 1, resources: {vcore: '1'}}
  - {op: expect, prefix_allocations: {more: 0}}
