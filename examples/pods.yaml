# Written for YuniKorn: a Job whose three pods start together or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: sleepers
spec:
  completions: 3
  parallelism: 3
  template:
    metadata:
      labels:
        yunikorn.apache.org/app-id: sleepers
      annotations:
        yunikorn.apache.org/task-group-name: workers
        yunikorn.apache.org/task-groups: |
          [{"name": "workers", "minMember": 3, "minResource": {"cpu": "500m", "memory": "64Mi"}}]
    spec:
      schedulerName: yunikorn
      restartPolicy: Never
      containers:
        - name: sleep
          image: busybox
          command: [sleep, "30"]
          resources:
            requests: {cpu: 500m, memory: 64Mi}
