name: priority-offset
about: A queue's offset is added to the priority of its asks.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: high, properties: {priority.offset: '10'}}
            - {name: low}
steps:
  - {op: add_app, id: h, user: ines, groups: [crew], queue: high}
  - {op: ask, app: h, prefix: h, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: l, user: ines, groups: [crew], queue: low}
  - {op: ask, app: l, prefix: above, count: 1, resources: {vcore: 1}, priority: 11}
  - {op: ask, app: l, prefix: below, count: 2, resources: {vcore: 1}, priority: 9}
  - {op: add_node, id: n1, resources: {vcore: 3}}
  - {op: expect, prefix_allocations: {above: 1, h: 2, below: 0}}
