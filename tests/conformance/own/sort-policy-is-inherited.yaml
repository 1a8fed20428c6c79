name: sort-policy-is-inherited
about: A leaf takes its parent's application order.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: farm, properties: {application.sort.policy: fair}, queues: [{name: oats}]}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: a, prefix: a, count: 9, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: b, prefix: b, count: 9, resources: {vcore: 1}}
  - {op: add_node, id: n1, resources: {vcore: 6}}
  - {op: expect, allocations: {a: 3, b: 3}}
