name: required-node-spares-priority
about: An ask for one node runs there though it is drained, but evicts no higher priority.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 2}, drained: true}
  - {op: add_app, id: a, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: a, prefix: a, count: 1, resources: {vcore: 1}, node: n1, priority: 5}
  - {op: add_app, id: d, user: ines, groups: [crew], queue: mill}
  - {op: ask, app: d, prefix: d, count: 2, resources: {vcore: 1}, required_node: n1}
  - {op: wait, seconds: 4}
  - {op: expect, allocations: {a: 1, d: 1}, preempted: {root: 0}}
