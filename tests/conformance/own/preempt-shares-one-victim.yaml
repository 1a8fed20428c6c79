name: preempt-shares-one-victim
about: One large victim makes room for several asks.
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
  - {op: add_node, id: n1, resources: {vcore: 6}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: h, count: 2, resources: {vcore: 3}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 3, resources: {vcore: 1}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {h: 1, w: 3}}
