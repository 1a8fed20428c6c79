name: preempt-spares-what-it-can
about: A small victim is spared when the large one that must go is enough.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: hog}
            - {name: needy, resources: {guaranteed: {vcore: 3}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: large, count: 1, resources: {vcore: 3}}
  - {op: ask, app: h, prefix: small, count: 1, resources: {vcore: 1}, priority: -5}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 3}}
  - {op: wait, seconds: 3}
  - {op: expect, prefix_allocations: {large: 0, small: 1, w: 1}}
