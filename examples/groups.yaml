# yaml-language-server: $schema=../docs/job.schema.json
# raykorn run -f examples/groups.yaml
name: driver-and-workers
queue: root.ml
working_dir: . # uploaded, so the nodes need not share this folder
command: [python3, groups.py]
groups:
  - name: driver
    cpu: 500m
    leader: true # when it has succeeded, the workers are stopped
  - name: worker
    count: 3
    gpu: 1
