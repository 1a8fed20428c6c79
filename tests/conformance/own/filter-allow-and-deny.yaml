name: filter-allow-and-deny
about: A rule applies only to the users and groups that its filter lets through.
config: |
  partitions:
    - name: default
      placementrules:
        - {name: fixed, value: staff, filter: {type: allow, users: [ines, omar], groups: [admins]}}
        - {name: fixed, value: open, filter: {type: deny, groups: [guests]}}
        - {name: fixed, value: rest}
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: staff}
            - {name: open}
            - {name: rest}
steps:
  - {op: add_app, id: a, user: omar, groups: [crew]}
  - {op: add_app, id: b, user: pia, groups: [crew, admins]}
  - {op: add_app, id: c, user: pia, groups: [crew]}
  - {op: add_app, id: d, user: raj, groups: [guests]}
  - {op: expect, queue: {a: root.staff, b: root.staff, c: root.open, d: root.rest}}
