name: gang-default-timeout
about: Without a timeout of its own, a gang has fifteen minutes.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - {name: mill}
steps:
  - {op: add_node, id: n1, resources: {vcore: 1}}
  - {op: add_app, id: g, user: ines, groups: [crew], queue: mill, placeholder_ask: {vcore: 2}, gang_style: hard}
  - {op: ask, app: g, prefix: ph, count: 2, resources: {vcore: 1}, task_group: ring, placeholder: true}
  - {op: wait, seconds: 899}
  - {op: expect, placeholders: {g: 1}}
  - {op: wait, seconds: 2}
  - {op: expect, state: {g: Failed}}
