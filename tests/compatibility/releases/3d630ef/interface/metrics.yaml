raykorn_actor_restarts_total:
  type: [counter]
  label actor: [value core, value dispatcher, value placeholder-manager, value shim]
raykorn_actor_up:
  type: [gauge]
  label actor: [value core, value dispatcher, value placeholder-manager, value shim]
raykorn_jobs:
  type: [gauge]
  label state: [value cancelled, value failed, value pending, value running, value succeeded]
raykorn_queue_allocations_total:
  type: [counter]
  label queue: []
  label state: [value allocated, value released]
raykorn_wait_seconds_bucket:
  type: [histogram]
  label le: []
raykorn_wait_seconds_count:
  type: [histogram]
raykorn_wait_seconds_sum:
  type: [histogram]
yunikorn_queue_app:
  type: [gauge]
  label queue: []
  label state: [value accepted, value running]
yunikorn_queue_app_total:
  type: [counter]
  label queue: []
  label state: [value completed, value failed]
yunikorn_queue_resource:
  type: [gauge]
  label queue: []
  label resource: [value licence, value memory, value nvidia.com/gpu, value vcore]
  label state: [value allocated, value guaranteed, value max, value pending, value preempting]
yunikorn_scheduler_application_submission_total:
  type: [counter]
  label result: [value accepted, value rejected]
yunikorn_scheduler_application_total:
  type: [gauge]
  label state: [value accepted, value completed, value failed, value running]
yunikorn_scheduler_container_allocation_attempt_total:
  type: [counter]
  label state: [value allocated, value released]
yunikorn_scheduler_licence_node_usage_total:
  type: [gauge]
  label range: ['value (10%,20%]', 'value (20%,30%]', 'value (30%,40%]', 'value (40%,50%]', 'value (50%,60%]', 'value (60%,70%]', 'value (70%,80%]', 'value (80%,90%]', 'value (90%,100%]', 'value [0,10%]']
yunikorn_scheduler_memory_node_usage_total:
  type: [gauge]
  label range: ['value (10%,20%]', 'value (20%,30%]', 'value (30%,40%]', 'value (40%,50%]', 'value (50%,60%]', 'value (60%,70%]', 'value (70%,80%]', 'value (80%,90%]', 'value (90%,100%]', 'value [0,10%]']
yunikorn_scheduler_node:
  type: [gauge]
  label state: [value active, value decommissioned, value draining]
yunikorn_scheduler_nvidia_com_gpu_node_usage_total:
  type: [gauge]
  label range: ['value (10%,20%]', 'value (20%,30%]', 'value (30%,40%]', 'value (40%,50%]', 'value (50%,60%]', 'value (60%,70%]', 'value (70%,80%]', 'value (80%,90%]', 'value (90%,100%]', 'value [0,10%]']
yunikorn_scheduler_vcore_node_usage_total:
  type: [gauge]
  label range: ['value (10%,20%]', 'value (20%,30%]', 'value (30%,40%]', 'value (40%,50%]', 'value (50%,60%]', 'value (60%,70%]', 'value (70%,80%]', 'value (80%,90%]', 'value (90%,100%]', 'value [0,10%]']
