name: preempt-counts-free-room
about: Room that is already free on the node is not evicted for.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: hog}
            - {name: needy, resources: {guaranteed: {vcore: 4}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 5}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: h, count: 3, resources: {vcore: 1}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 3}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {h: 2, w: 1}, preempted: {root: 1}}
