name: create-below-leaf-rejects
about: A rule that would create a queue below a leaf rejects, and the next is not tried.
config: |
  partitions:
    - name: default
      placementrules: [{name: provided, create: true}, {name: fixed, value: rest}]
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
            - {name: rest}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: root.mill.below}
  - {op: add_app, id: b, user: ines, groups: [crew]}
  - {op: expect, accepted: {a: false}, queue: {b: root.rest}}
