name: other-partitions-are-separate
about: Another partition's queues are not this one's.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
    - name: annex
      queues: [{name: kiln, submitacl: '*'}]
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: kiln}
  - {op: expect, accepted: {a: true, b: false}}
