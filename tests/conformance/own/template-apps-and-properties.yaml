name: template-apps-and-properties
about: A template gives a created leaf its application limit and its properties.
config: |
  partitions:
    - name: default
      placementrules: [{name: provided, create: true}]
      queues:
        - name: root
          submitacl: '*'
          childtemplate: {maxapplications: 2, properties: {application.sort.policy: fair}}
          queues:
            - {name: mill}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: made}
  - {op: ask, app: a, prefix: a, count: 9, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: made}
  - {op: ask, app: b, prefix: b, count: 9, resources: {vcore: 1}}
  - {op: add_app, id: c, user: ines, groups: [crew], queue: made}
  - {op: ask, app: c, prefix: c, count: 9, resources: {vcore: 1}}
  - {op: add_node, id: n1, resources: {vcore: 6}}
  - {op: expect, allocations: {a: 3, b: 3, c: 0}}
