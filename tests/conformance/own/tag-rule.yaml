name: tag-rule
about: The tag rule escapes dots, skips its parent for a full path, and fails without the tag.
config: |
  partitions:
    - name: default
      placementrules:
        - {name: tag, value: Namespace, create: true, parent: {name: fixed, value: root.spaces}}
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: spaces, parent: true}
            - {name: mill}
steps:
  - {op: add_app, id: a, user: ines, groups: [crew], tags: {namespace: web.shop}}
  - {op: add_app, id: b, user: ines, groups: [crew], tags: {namespace: root.mill}}
  - {op: add_app, id: c, user: ines, groups: [crew]}
  - {op: expect, queue: {a: root.spaces.web_dot_shop, b: root.mill}, accepted: {c: false}}
