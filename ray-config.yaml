# A local cluster of two nodes. The amounts are declared, so a laptop can stand in for GPUs.
backend: ray
ray:
  address: local
  nodes:
    - {name: a, resources: {cpu: 4, memory: 8Gi, gpu: 2}, labels: {rack: r1}}
    - {name: b, resources: {cpu: 4, memory: 8Gi, gpu: 2}, labels: {rack: r2}}
queues: examples/queues.yaml
defaults:
  export: true # tasks get their submitter's environment, and so their virtualenv
  ray_job: {cpu: 2} # the grant of a `ray job submit`, here small enough for root.default
api: {host: 127.0.0.1, port: 0} # 0 picks a free port
