name: gang-hard-after-swap
about: One swap does not save an incomplete hard gang from its timeout.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
steps:
  - {op: add_node, id: n, resources: {vcore: '2'}}
  - {op: add_app, id: g, user: u, groups: [g], queue: root.a, placeholder_ask: {vcore: '4'}, timeout: 5, gang_style: hard}
  - {op: ask, app: g, prefix: ph, count: 4, resources: {vcore: '1'}, task_group: t, placeholder: true}
  - {op: ask, app: g, prefix: r, count: 1, resources: {vcore: '1'}, task_group: t}
  - {op: wait, seconds: 8}
  - {op: expect, state: {g: Failed}}
