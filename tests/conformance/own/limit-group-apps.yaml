name: limit-group-apps
about: A group's limit on running applications counts all its users.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill, limits: [{groups: [crew], maxapplications: 1}]}
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: 1}}
  - {op: add_app, id: b, user: omar, groups: [crew], queue: mill}
  - {op: ask, app: b, prefix: b, count: 1, resources: {vcore: 1}}
  - {op: expect, allocations: {a: 1, b: 0}}
  - {op: release, app: a, prefix: a, count: 1}
  - {op: expect, allocations: {b: 1}}
