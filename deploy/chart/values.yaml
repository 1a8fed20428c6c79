image:
  repository: raykorn  # built from deploy/Dockerfile; name your registry here
  tag: ""  # the chart's appVersion
imagePullSecrets: []

replicas: 1  # any others stand by for the Lease, and all serve the admission webhook
resources:
  requests: {cpu: "1", memory: 2Gi}
nodeSelector: {}
tolerations: []
affinity: {}
env: []  # such as OTEL_EXPORTER_OTLP_ENDPOINT

schedulerName: yunikorn
admission:
  enabled: true
  port: 9089
  failurePolicy: Ignore  # with Fail, no pod is admitted unchecked while the scheduler is down

# The ConfigMap yunikorn-defaults, as in YuniKorn's chart: queues.yaml, service.* and so on.
yunikornDefaults: {}

# More keys of ray-config.yaml.
config: {}
