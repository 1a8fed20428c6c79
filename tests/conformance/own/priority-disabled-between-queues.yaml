name: priority-disabled-between-queues
about: With priority off on a parent, its children share fairly.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {application.sort.priority: disabled}
          queues:
            - {name: ash}
            - {name: elm}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: ash}
  - {op: ask, app: a, prefix: a, count: 9, resources: {vcore: 1}, priority: 50}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: elm}
  - {op: ask, app: b, prefix: b, count: 9, resources: {vcore: 1}}
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: expect, allocations: {a: 2, b: 2}}
