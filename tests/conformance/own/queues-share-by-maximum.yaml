name: queues-share-by-maximum
about: Queues without guarantees share in proportion to their maxima.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: ash, resources: {max: {vcore: 30}}}
            - {name: elm, resources: {max: {vcore: 10}}}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: ash}
  - {op: ask, app: a, prefix: a, count: 20, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: elm}
  - {op: ask, app: b, prefix: b, count: 20, resources: {vcore: 1}}
  - {op: add_node, id: n1, resources: {vcore: 8}}
  - {op: expect, allocations: {a: 6, b: 2}}
