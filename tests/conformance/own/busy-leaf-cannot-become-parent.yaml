name: busy-leaf-cannot-become-parent
about: A reload that would turn a leaf with applications into a parent is refused.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: mill, queues: [{name: x}]}
  - {op: expect, reload_ok: false}
  - {op: remove_app, id: a}
  - op: reload_config
    config: |
      partitions:
        - name: default
          queues:
            - name: root
              submitacl: '*'
              queues:
                - {name: mill, queues: [{name: x}]}
  - {op: add_app, id: b, user: ines, groups: [crew], queue: root.mill.x}
  - {op: expect, reload_ok: true, accepted: {b: true}}
