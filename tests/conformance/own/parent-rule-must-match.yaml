name: parent-rule-must-match
about: A parent rule that its filter or its create flag stops fails the whole rule.
config: |
  partitions:
    - name: default
      placementrules:
        - {name: user, create: true, parent: {name: tag, value: team, filter: {users: [ines]}}}
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: known, parent: true}
            - {name: default}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], tags: {team: known}}
  - {op: add_app, id: b, user: ines, groups: [crew], tags: {team: unknown}}
  - {op: add_app, id: c, user: omar, groups: [crew], tags: {team: known}}
  - {op: expect, queue: {a: root.known.ines, b: root.default, c: root.default}}
