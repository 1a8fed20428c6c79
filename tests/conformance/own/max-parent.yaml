name: max-parent
about: Leaves together stay within their parent's maximum.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: farm, resources: {max: {vcore: 4}}, queues: [{name: oats}, {name: rye}]}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: a, prefix: a, count: 9, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.farm.rye}
  - {op: ask, app: b, prefix: b, count: 9, resources: {vcore: 1}}
  - {op: add_node, id: n1, resources: {vcore: 20}}
  - {op: expect, allocations: {a: 2, b: 2}}
