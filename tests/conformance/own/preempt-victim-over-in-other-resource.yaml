name: preempt-victim-over-in-other-resource
about: A queue below its guarantee in the contested resource is spared.
config: |
  partitions:
  - name: default
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
        resources:
          guaranteed:
            vcore: '4'
            memory: 1Gi
      - name: b
        resources:
          guaranteed:
            vcore: '2'
      properties:
        preemption.delay: 10s
steps:
  - {op: add_node, id: n, resources: {vcore: '3', memory: 64Gi}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.b}
  - {op: ask, app: a, prefix: a, count: 3, resources: {vcore: '1', memory: 4Gi}}
  - {op: ask, app: b, prefix: b, count: 2, resources: {vcore: '1'}}
  - {op: wait, seconds: 15}
  - {op: expect, allocations: {a: 3, b: 0}}
