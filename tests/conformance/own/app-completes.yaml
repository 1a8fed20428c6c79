name: app-completes
about: An application with nothing left completes after 30 seconds.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 2}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: 1}}
  - {op: release, app: a, prefix: a, count: 1}
  - {op: wait, seconds: 29}
  - {op: expect, state: {a: Completing}}
  - {op: wait, seconds: 2}
  - {op: ask, app: a, prefix: late, count: 1, resources: {vcore: 1}}
  - {op: expect, state: {a: Completed}, allocations: {a: 0}}
