name: names-ignore-case
about: Queue names are compared and reported in lower case.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: Mill}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: ROOT.mILL}
  - {op: expect, queue: {a: root.mill}}
