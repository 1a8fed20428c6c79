name: removed-queue-drains
about: A removed queue keeps its work and its maximum, takes no more, and is active if it returns.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill, resources: {max: {vcore: 2}}}
            - {name: kiln}
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 4, resources: {vcore: 1}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: kiln}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: mill}
  - {op: release, app: a, prefix: a, count: 1}
  - {op: expect, reload_ok: true, accepted: {b: false}, allocations: {a: 2}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: mill, resources: {max: {vcore: 3}}}
  - {op: add_app, id: c, user: ines, groups: [crew], queue: mill}
  - {op: expect, accepted: {c: true}, allocations: {a: 3}}
