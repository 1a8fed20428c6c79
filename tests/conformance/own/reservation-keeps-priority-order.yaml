name: reservation-keeps-priority-order
about: A reservation does not put an old ask ahead of an equally large, more urgent one.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 1}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 2, resources: {vcore: 1}}
  - {op: wait, seconds: 4}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: b, prefix: b, count: 1, resources: {vcore: 1}, priority: 5}
  - {op: release, app: a, prefix: a, count: 1}
  - {op: expect, allocations: {a: 0, b: 1}}
