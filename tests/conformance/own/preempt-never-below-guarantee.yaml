name: preempt-never-below-guarantee
about: A victim whose eviction would take its queue below the guarantee stays.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: hog, resources: {guaranteed: {vcore: 3}}}
            - {name: needy, resources: {guaranteed: {vcore: 2}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: hog}
  - {op: ask, app: h, prefix: h, count: 2, resources: {vcore: 2}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 1}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {h: 2, w: 0}, preempted: {root: 0}}
