name: namespace-quota
about: An application's quota tag bounds a dynamic queue, and not a configured one.
config: |
  partitions:
    - name: default
      placementrules: [{name: provided, create: true}]
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 20}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: made, tags: {namespace.resourcequota: '{"resources": {"vcore": {"value": 2000}}}'}}
  - {op: ask, app: a, prefix: a, count: 5, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: mill, tags: {namespace.resourcequota: '{"resources": {"vcore": {"value": 2000}}}'}}
  - {op: ask, app: b, prefix: b, count: 5, resources: {vcore: 1}}
  - {op: expect, allocations: {a: 2, b: 5}}
