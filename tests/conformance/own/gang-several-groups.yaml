name: gang-several-groups
about: Each real ask takes a placeholder of its own task group.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 5}}
  - {op: add_app, id: g, user: ines, groups: [crew], queue: mill, placeholder_ask: {vcore: 5}}
  - {op: ask, app: g, prefix: driver-ph, count: 1, resources: {vcore: 3}, task_group: driver, placeholder: true}
  - {op: ask, app: g, prefix: worker-ph, count: 2, resources: {vcore: 1}, task_group: worker, placeholder: true}
  - {op: expect, state: {g: Running}}
  - {op: ask, app: g, prefix: worker, count: 3, resources: {vcore: 1}, task_group: worker}
  - {op: expect, prefix_allocations: {driver-ph: 1, worker-ph: 0, worker: 2}}
  - {op: ask, app: g, prefix: driver, count: 1, resources: {vcore: 2}, task_group: driver}
  - {op: expect, placeholders: {g: 0}, prefix_allocations: {driver: 1, worker: 3}}
