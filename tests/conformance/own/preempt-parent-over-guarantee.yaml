name: preempt-parent-over-guarantee
about: A leaf's own guarantee entitles it, although its parent's is used up.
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
            vcore: '4'
        queues:
        - name: a
          resources:
            guaranteed:
              vcore: '2'
        - name: b
          resources:
            guaranteed:
              vcore: '2'
          properties:
            preemption.policy: disabled
      - name: o
      properties:
        preemption.delay: 10s
steps:
  - {op: add_node, id: n, resources: {vcore: '8'}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.p.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.p.b}
  - {op: add_app, id: o, user: u, groups: [g], queue: root.o}
  - {op: ask, app: b, prefix: b, count: 4, resources: {vcore: '1'}}
  - {op: ask, app: o, prefix: o, count: 4, resources: {vcore: '1'}}
  - {op: ask, app: a, prefix: a, count: 2, resources: {vcore: '1'}}
  - {op: wait, seconds: 15}
  - {op: expect, allocations: {a: 2, b: 4, o: 2}}
