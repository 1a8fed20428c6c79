ray:
  nodes:
    - {name: a, resources: {cpu: 4, memory: 8Gi, gpu: 2}, labels: {rack: r1}}
    - {name: b, resources: {cpu: 4, memory: 8Gi, licence: 1}, labels: {rack: r2}}
queues: queues.yaml
api: {port: 0}
retention: {logs: 800000h, log_size: 4Ki}
