name: limit-added-by-reload
about: A limit that a reload adds counts what the user already holds.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 9}}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 2, resources: {vcore: 1}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: mill, limits: [{users: ['*'], maxresources: {vcore: 3}}]}
  - {op: ask, app: a, prefix: more, count: 4, resources: {vcore: 1}}
  - {op: expect, allocations: {a: 3}}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: mill}
  - {op: expect, allocations: {a: 6}}
