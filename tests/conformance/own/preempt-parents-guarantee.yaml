name: preempt-parents-guarantee
about: A leaf with no guarantee reclaims, and is protected, by its parent's.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: east, resources: {guaranteed: {vcore: 2}}, queues: [{name: x}]}
            - {name: west, resources: {guaranteed: {vcore: 3}}, queues: [{name: y}]}
steps:
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: root.east.x}
  - {op: ask, app: h, prefix: h, count: 4, resources: {vcore: 1}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: root.west.y}
  - {op: ask, app: w, prefix: w, count: 3, resources: {vcore: 1}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {h: 2, w: 2}}
