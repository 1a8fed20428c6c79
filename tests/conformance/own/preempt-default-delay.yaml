name: preempt-default-delay
about: Without a delay of its own, a queue waits 30 seconds before it preempts.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: hog}
            - {name: needy, resources: {guaranteed: {vcore: 1}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 2}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: h, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 1}}
  - {op: wait, seconds: 29}
  - {op: expect, allocations: {w: 0}}
  - {op: wait, seconds: 2}
  - {op: expect, allocations: {w: 1}}
