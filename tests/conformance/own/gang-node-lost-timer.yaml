name: gang-node-lost-timer
about: A gang that loses all its placed placeholders starts its timeout afresh.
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
  - {op: wait, seconds: 1}
  - {op: remove_node, id: n}
  - {op: wait, seconds: 8}
  - {op: expect, state: {g: Accepted}}
