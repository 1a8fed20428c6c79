name: preempt-sibling-parent-guarantee
about: A leaf uses its parent's guarantee against a sibling that is over its own.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: p
        resources:
          guaranteed:
            vcore: '6'
        queues:
        - name: a
        - name: b
          resources:
            guaranteed:
              vcore: '1'
      properties:
        preemption.delay: 10s
steps:
  - {op: add_node, id: n, resources: {vcore: '4'}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.p.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.p.b}
  - {op: ask, app: b, prefix: b, count: 4, resources: {vcore: '1'}}
  - {op: ask, app: a, prefix: a, count: 2, resources: {vcore: '1'}}
  - {op: wait, seconds: 15}
  - {op: expect, allocations: {a: 2, b: 2}}
