name: limit-group
about: A named group shares one allowance, and so do all whom only the wildcard matches.
config: |
  partitions:
    - name: default
      queues:
        - name: root
          submitacl: '*'
          queues:
            - name: mill
              limits:
                - {groups: [bakers], maxresources: {vcore: 4}}
                - {groups: ['*'], maxresources: {vcore: 2}}
steps:
  - {op: add_node, id: n1, resources: {vcore: 20}}
  - {op: add_app, id: a, user: ines, groups: [bakers], queue: mill}
  - {op: ask, app: a, prefix: a, count: 3, resources: {vcore: 1}}
  - {op: add_app, id: b, user: omar, groups: [bakers], queue: mill}
  - {op: ask, app: b, prefix: b, count: 3, resources: {vcore: 1}}
  - {op: add_app, id: c, user: pia, groups: [cooks], queue: mill}
  - {op: ask, app: c, prefix: c, count: 1, resources: {vcore: 1}}
  - {op: add_app, id: d, user: raj, groups: [vets], queue: mill}
  - {op: ask, app: d, prefix: d, count: 3, resources: {vcore: 1}}
  - {op: expect, allocations: {a: 3, b: 1, c: 1, d: 1}}
