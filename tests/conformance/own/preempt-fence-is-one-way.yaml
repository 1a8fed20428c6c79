name: preempt-fence-is-one-way
about: A fenced tree preempts only within itself, but can be preempted from outside.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - name: tenant
              properties: {preemption.policy: fence}
              queues:
                - {name: hog}
                - {name: needy, resources: {guaranteed: {vcore: 3}}}
            - {name: other}
            - {name: system, resources: {guaranteed: {vcore: 1}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: add_app, id: o, user: ines, groups: [crew], queue: other}
  - {op: ask, app: o, prefix: o, count: 2, resources: {vcore: 1}, priority: -1}
  - {op: add_app, id: h, user: ines, groups: [crew], queue: root.tenant.hog}
  - {op: ask, app: h, prefix: h, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: root.tenant.needy}
  - {op: ask, app: w, prefix: w, count: 1, resources: {vcore: 1}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {o: 2, h: 1, w: 1}}
  - {op: add_app, id: s, user: ines, groups: [crew], queue: system}
  - {op: ask, app: s, prefix: s, count: 1, resources: {vcore: 1}, priority: 1}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {s: 1}}
  - {op: ask, app: w, prefix: more, count: 2, resources: {vcore: 1}}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {o: 1, h: 0, w: 2}}
