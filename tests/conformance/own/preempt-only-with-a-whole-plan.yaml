name: preempt-only-with-a-whole-plan
about: Nothing is evicted when no single node could be made to fit the ask.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: hog}
            - {name: safe, properties: {preemption.policy: disabled}}
            - {name: needy, resources: {guaranteed: {vcore: 3}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 3}}
  - {op: add_node, id: n2, resources: {vcore: 3}}
  - {op: add_app, id: s, user: ines, groups: [crew], queue: safe}
  - {op: ask, app: s, prefix: s, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: h, count: 4, resources: {vcore: 1}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 3}}
  - {op: wait, seconds: 5}
  - {op: expect, allocations: {h: 4, w: 0}, preempted: {root: 0}}
