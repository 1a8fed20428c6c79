name: filter-pattern
about: A single entry with pattern characters is a pattern, tried on each group alone.
config: |
  partitions:
    - name: default
      placementrules: [{name: fixed, value: dev, filter: {groups: ['^dev_.*$']}}]
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: dev}
            - {name: default}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew, dev_app]}
  - {op: add_app, id: b, user: ines, groups: [old_dev_app]}
  - {op: expect, queue: {a: root.dev, b: root.default}}
