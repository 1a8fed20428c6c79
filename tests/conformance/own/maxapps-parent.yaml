name: maxapps-parent
about: A parent's limit on running applications counts all its leaves.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - name: farm
              maxapplications: 2
              queues: [{name: oats, maxapplications: 2}, {name: rye, maxapplications: 2}]
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: b, prefix: b, count: 1, resources: {vcore: 1}}
  - {op: add_app, id: c, user: ines, groups: [crew], queue: root.farm.rye}
  - {op: ask, app: c, prefix: c, count: 1, resources: {vcore: 1}}
  - {op: expect, allocations: {c: 0}}
  - {op: remove_app, id: a}
  - {op: expect, allocations: {c: 1}}
