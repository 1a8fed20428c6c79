name: limit-on-partition
about: A partition's limit holds across all its queues.
config: |
  partitions:
    - name: default
      limits: [{users: [ines], maxresources: {vcore: 3}}]
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: ash}
            - {name: elm}
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: ash}
  - {op: ask, app: a, prefix: a, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: elm}
  - {op: ask, app: b, prefix: b, count: 2, resources: {vcore: 1}}
  - {op: expect, allocations: {a: 2, b: 1}}
