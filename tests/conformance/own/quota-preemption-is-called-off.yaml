name: quota-preemption-is-called-off
about: A cut that is undone before its delay evicts nothing, and a second cut keeps the first's time.
config: |
  partitions:
    - name: default
      preemption: {quotapreemptionenabled: true}
      queues:
        - name: root
          submitacl: '*'
          properties: {quota.preemption.delay: 5s}
          queues:
            - {name: mill, resources: {max: {vcore: 8}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 8, resources: {vcore: 1}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          preemption: {quotapreemptionenabled: true}
          queues:
            - name: root
              submitacl: '*'
              properties: {quota.preemption.delay: 5s}
              queues:
                - {name: mill, resources: {max: {vcore: 4}}}
  - {op: wait, seconds: 3}
  - op: reload_config
    config: |
      partitions:
        - name: default
          preemption: {quotapreemptionenabled: true}
          queues:
            - name: root
              submitacl: '*'
              properties: {quota.preemption.delay: 5s}
              queues:
                - {name: mill, resources: {max: {vcore: 8}}}
  - {op: wait, seconds: 9}
  - {op: expect, allocations: {a: 8}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          preemption: {quotapreemptionenabled: true}
          queues:
            - name: root
              submitacl: '*'
              properties: {quota.preemption.delay: 5s}
              queues:
                - {name: mill, resources: {max: {vcore: 6}}}
  - {op: wait, seconds: 3}
  - op: reload_config
    config: |
      partitions:
        - name: default
          preemption: {quotapreemptionenabled: true}
          queues:
            - name: root
              submitacl: '*'
              properties: {quota.preemption.delay: 5s}
              queues:
                - {name: mill, resources: {max: {vcore: 4}}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {a: 4}}
