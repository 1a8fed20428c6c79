name: acl-admin-and-inherited
about: An admin ACL also lets its users submit, and an ACL holds for all queues below.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: ' '
          queues:
            - {name: farm, adminacl: ines, queues: [{name: oats, submitacl: ' bakers'}, {name: rye}]}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.farm.oats}
  - {op: add_app, id: b, user: pia, groups: [bakers], queue: root.farm.oats}
  - {op: add_app, id: c, user: pia, groups: [bakers], queue: root.farm.rye}
  - {op: expect, accepted: {a: true, b: true, c: false}}
