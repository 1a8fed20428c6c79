name: preempt-with-priority-offsets
about: Offsets and fences change which priorities an asker may evict.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          properties: {preemption.delay: 1s}
          queues:
            - {name: lifted, properties: {priority.offset: '10'}}
            - {name: fenced, properties: {priority.policy: fence}}
            - {name: needy, resources: {guaranteed: {vcore: 4}}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 4}}
  - {op: add_app, id: l, user: ines, groups: [crew], queue: lifted}
  - {op: ask, app: l, prefix: l, count: 2, resources: {vcore: 1}}
  - {op: add_app, id: f, user: ines, groups: [crew], queue: fenced}
  - {op: ask, app: f, prefix: f, count: 2, resources: {vcore: 1}, priority: 900}
  - {op: add_app, id: w, user: ines, groups: [crew], queue: needy}
  - {op: ask, app: w, prefix: w, count: 4, resources: {vcore: 1}, priority: 5}
  - {op: wait, seconds: 3}
  - {op: expect, allocations: {l: 2, f: 0, w: 2}}
