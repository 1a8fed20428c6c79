name: preempt-victim-mem-at-guarantee
about: A guarantee of a resource that nobody is short of does not stop an eviction.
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
            vcore: '2'
            memory: 8Gi
      - name: b
        resources:
          guaranteed:
            vcore: '4'
            memory: 8Gi
      properties:
        preemption.delay: 10s
steps:
  - {op: add_node, id: n, resources: {vcore: '8', memory: 64Gi}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.a}
  - {op: add_app, id: b, user: u, groups: [g], queue: root.b}
  - {op: ask, app: a, prefix: a, count: 8, resources: {vcore: '1', memory: 1Gi}}
  - {op: ask, app: b, prefix: b, count: 4, resources: {vcore: '1', memory: 1Gi}}
  - {op: wait, seconds: 15}
  - {op: expect, allocations: {a: 4, b: 4}}
