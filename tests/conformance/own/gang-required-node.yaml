name: gang-required-node
about: A member that needs another node uses up one placeholder, not all.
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
  - {op: add_app, id: g, user: u, groups: [g], queue: root.a, placeholder_ask: {vcore: '4'}}
  - {op: ask, app: g, prefix: ph, count: 4, resources: {vcore: '1'}, task_group: t, placeholder: true}
  - {op: add_node, id: m, resources: {vcore: '1'}}
  - {op: ask, app: g, prefix: r, count: 1, resources: {vcore: '1'}, task_group: t, required_node: m}
  - {op: expect, placeholders: {g: 3}, allocations: {g: 1}}
