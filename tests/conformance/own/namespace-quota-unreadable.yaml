name: namespace-quota-unreadable
about: A quota tag that cannot be read sets nothing.
config: |
  partitions:
  - name: default
    placementrules:
    - name: provided
      create: true
    queues:
    - name: root
      submitacl: '*'
      queues:
      - name: p
        parent: true
steps:
  - {op: add_app, id: a, user: u, groups: [g], queue: root.p.x, tags: {namespace.resourcequota: '{"resources":{"vcore":{"value":1e999}}}'}}
  - {op: expect, accepted: {a: true}}
