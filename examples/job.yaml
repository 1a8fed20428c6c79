# raykorn submit -f examples/job.yaml
name: estimate-pi
queue: root.analytics
command: [python3, crunch.py, 2]
cwd: . # relative to this file
count: 3
cpu: 500m
memory: 256Mi
time_limit: 1m
retries: 1
env:
  PYTHONUNBUFFERED: 1
