name: recovery-queue-is-closed
about: Nobody can submit to the recovery queue.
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
  - {op: add_app, id: a, user: ines, groups: [crew], force: true}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: 'root.@recovery@'}
  - {op: expect, queue: {a: 'root.@recovery@'}, accepted: {b: false}}
