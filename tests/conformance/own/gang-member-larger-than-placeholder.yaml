name: gang-member-larger-than-placeholder
about: Placeholders too small for the real ask are given up, and it queues as usual.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 3}}
  - {op: add_app, id: g, user: ines, groups: [crew], queue: mill, placeholder_ask: {vcore: 2}}
  - {op: ask, app: g, prefix: ph, count: 2, resources: {vcore: 1}, task_group: ring, placeholder: true}
  - {op: ask, app: g, prefix: g, count: 1, resources: {vcore: 3}, task_group: ring}
  - {op: expect, placeholders: {g: 0}, allocations: {g: 1}}
