# The recommended policies, on open queues. `raykorn up` uses this when it is given no queues.
# Every queue inherits these properties, and YuniKorn ignores them.
partitions:
  - name: default
    placementrules:
      - {name: provided, create: true}
    queues:
      - name: root
        submitacl: "*"
        properties:
          raykorn.reservation: backfill # reserve capacity for the first blocked job
          raykorn.runtime: learned # predict run times from each user's finished jobs
          raykorn.fairshare.halflife: 24h # whoever has used less lately goes first
          raykorn.preemption.priority: enabled # within a queue too
          raykorn.preemption.gangs: enabled
          raykorn.preemption.minruntime: 5m
          raykorn.packing: gpu
        queues:
          - name: default
