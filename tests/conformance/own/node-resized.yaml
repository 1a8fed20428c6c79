name: node-resized
about: A node that grows takes more; one that shrinks keeps what it runs and takes nothing.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 2}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 9, resources: {vcore: 1}}
  - {op: resize_node, id: n1, resources: {vcore: 4}}
  - {op: expect, allocations: {a: 4}}
  - {op: resize_node, id: n1, resources: {vcore: 2}}
  - {op: release, app: a, prefix: a, count: 1}
  - {op: expect, allocations: {a: 3}}
  - {op: release, app: a, prefix: a, count: 2}
  - {op: expect, allocations: {a: 2}}
