name: quota-preemption-of-a-parent
about: A parent's cut is spread over its leaves, and respects their guarantees.
config: |
  partitions:
    - name: default
      preemption: {quotapreemptionenabled: true}
      queues:
        - name: root
          submitacl: '*'
          properties: {quota.preemption.delay: 5s}
          queues:
            - name: farm
              resources: {max: {vcore: 12}}
              queues:
                - {name: oats, resources: {guaranteed: {vcore: 3}}}
                - {name: rye}
                - {name: hay}
steps:
  - {op: add_node, id: n1, resources: {vcore: 12}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: ask, app: a, prefix: a, count: 4, resources: {vcore: 1}}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.farm.rye}
  - {op: ask, app: b, prefix: b, count: 4, resources: {vcore: 1}}
  - {op: add_app, id: c, user: ines, groups: [crew], queue: root.farm.hay}
  - {op: ask, app: c, prefix: c, count: 4, resources: {vcore: 1}}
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
                - name: farm
                  resources: {max: {vcore: 7}}
                  queues:
                    - {name: oats, resources: {guaranteed: {vcore: 3}}}
                    - {name: rye}
                    - {name: hay}
  - {op: wait, seconds: 7}
  - {op: expect, allocations: {a: 3, b: 2, c: 2}}
