# Two teams share eight CPUs. Each is guaranteed four, and may borrow up to its maximum.
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        properties:
          preemption.delay: 3s # how long a team waits before it takes its guarantee back
        queues:
          - name: analytics
            resources:
              guaranteed: {vcore: 4}
              max: {vcore: 6, nvidia.com/gpu: 0}
          - name: ml
            resources:
              guaranteed: {vcore: 4, nvidia.com/gpu: 4}
              max: {vcore: 6}
          - name: default
            resources:
              max: {vcore: 2}
