name: dynamic-queue-is-cleaned-up
about: An empty dynamic queue goes, so its name can be used anew for a parent.
config: |
  partitions:
    - name: default
      placementrules: [{name: provided, create: true}]
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.made}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.made.below}
  - {op: remove_app, id: a}
  - {op: add_app, id: c, user: ines, groups: [crew], queue: root.made.below}
  - {op: expect, accepted: {b: false, c: true}}
