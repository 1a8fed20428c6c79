name: quota-other-resource-guarantee
about: A guarantee of another resource does not stop quota preemption.
config: |
  partitions:
  - name: default
    preemption:
      quotapreemptionenabled: true
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: a
        resources:
          max:
            vcore: '8'
          guaranteed:
            memory: 8Gi
        properties:
          quota.preemption.delay: 5s
steps:
  - {op: add_node, id: n, resources: {vcore: '8', memory: 64Gi}}
  - {op: add_app, id: a, user: u, groups: [g], queue: root.a}
  - {op: ask, app: a, prefix: a, count: 8, resources: {vcore: '1', memory: 1Gi}}
  - op: reload_config
    config: |
      partitions:
      - name: default
        preemption:
          quotapreemptionenabled: true
        queues:
        - name: root
          submitacl: '*'
          queues:
          - name: a
            resources:
              max:
                vcore: '4'
              guaranteed:
                memory: 8Gi
            properties:
              quota.preemption.delay: 5s
  - {op: wait, seconds: 8}
  - {op: expect, allocations: {a: 4}}
