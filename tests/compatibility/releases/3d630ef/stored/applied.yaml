partitions:
  - name: default
    placementrules:
      - {name: provided, create: true}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: default
          - name: ml
            adminacl: " leads"
            maxapplications: 20
            resources: {guaranteed: {vcore: 2}, max: {vcore: 6, nvidia.com/gpu: 2}}
            properties: {raykorn.reservation: backfill, raykorn.packing: gpu, priority.offset: "1"}
            limits: [{users: [omar], maxresources: {vcore: 3}}]
          - name: fair
            properties: {raykorn.fairshare.halflife: 800000h}
            queues: [{name: heavy}, {name: light}]
          - name: teams
            parent: true
            childtemplate: {resources: {max: {vcore: 1}}}
