name: default-group-is-the-user
about: With no groups given, a user's one group has the user's name.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: ''
          queues:
            - {name: mill, submitacl: ' ines'}
steps:
  - {op: add_app, id: a, user: ines, groups: [], queue: mill}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: mill}
  - {op: expect, accepted: {a: true, b: false}}
