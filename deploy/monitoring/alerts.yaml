# Prometheus alert rules for Raykorn. See docs/monitoring.md.
#
# One `job` is one cluster, and its name begins with "raykorn". Its instances are the leader and any
# standbys, so a rule about the cluster takes the maximum of a gauge and the sum of an increase.
groups:
  - name: raykorn-scheduler
    rules:
      # A standby may answer with 503, so one instance that can be scraped is enough.
      - alert: RaykornNotScraped
        expr: max by (job) (up{job=~"raykorn.*"}) == 0 or absent(up{job=~"raykorn.*"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No Raykorn scheduler can be scraped.
          description: >-
            Run `raykorn status`. If it is not running, read logs/supervisor.log in its state folder
            and run `raykorn up`. If it is, look for Prometheus's token in `raykorn token list`.

      - alert: RaykornJournalUnreachable
        expr: raykorn_journal_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its journal."
          description: >-
            New jobs are refused and none starts, while running tasks go on. Run `raykorn status`
            for the database and the cause. Scheduling resumes once the database answers.

      # The actors are stopped while the journal is unreachable, which has its own alert.
      - alert: RaykornActorDown
        expr: raykorn_actor_up == 0 unless on (job, instance) raykorn_journal_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.actor }} actor of {{ $labels.instance }} is down.
          description: >-
            Run `raykorn status` for its last failure, and read its log under logs/ in the state
            folder. If it cannot write the journal, free some disk space.

      - alert: RaykornActorRestarting
        expr: round(increase(raykorn_actor_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.actor }} actor of {{ $labels.instance }} has restarted {{ $value }} times
            in 15 minutes.
          description: >-
            Run `raykorn status` for its last failure. Once it stays up, run `raykorn audit`.

      # A scrape has none of the core's metrics if the core takes more than 3 s.
      - alert: RaykornCoreNotAnswering
        expr: raykorn_actor_up{actor="core"} == 1 unless on (job, instance) yunikorn_scheduler_node
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The core of {{ $labels.instance }} runs, but does not answer scrapes.
          description: >-
            No alert on queues or nodes can fire meanwhile. Run `raykorn status` for the core's pid,
            and see whether that process is short of CPU or memory.

      - alert: RaykornConfigNotApplied
        expr: min by (job) (raykorn_config_applied) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The queues in the ConfigMaps are not in force.
          description: >-
            Run `raykorn status` for the cause, and try a corrected file with
            `raykorn config check queues.yaml`. With no good queues, a new scheduler binds nothing.

      # While a core does not answer, the count may be that of an idle standby.
      - alert: RaykornNodesLost
        expr: |
          1 - max by (job) (sum without (state) (yunikorn_scheduler_node{state=~"active|draining"}))
            / max_over_time(
                max by (job) (sum without (state) (yunikorn_scheduler_node{state=~"active|draining"}))[1h:1m]
              )
          > 0.05
          unless on (job) (raykorn_actor_up{actor="core"} unless on (job, instance) yunikorn_scheduler_node)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster has lost {{ $value | humanizePercentage }} of its nodes within an hour.
          description: >-
            Run `raykorn nodes` to see which are left, and `raykorn jobs --state pending` for the
            jobs that wait.

  - name: raykorn-queues
    rules:
      # The resource that is nearest to its guarantee counts. A queue that has all its GPUs is not
      # owed the memory that its waiting tasks also ask for.
      - alert: RaykornQueueBelowGuarantee
        expr: |
          max by (job, queue) (
            yunikorn_queue_resource{state="allocated"}
              / ignoring (state) yunikorn_queue_resource{state="guaranteed"}
            and ignoring (state) yunikorn_queue_resource{state="pending"} > 0
          ) < 0.9
          unless on (job, queue) raykorn_queue_budget_spent == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.queue }} has work waiting, and only {{ $value | humanizePercentage }} of its
            guarantee.
          description: >-
            Run `raykorn jobs --queue {{ $labels.queue }} --state pending`, then `raykorn why JOB`.
            It says what holds the job back, and why it preempts nothing.

      # A wait is measured only when it ends, so RaykornLongWaits misses a queue that gets nothing.
      # Only leaves have counters of allocations, which keeps their parents from alerting too.
      - alert: RaykornQueueStarved
        expr: |
          max by (job, queue) (yunikorn_queue_resource{state="pending"}) > 0
          and on (job, queue) raykorn_queue_allocations_total
          unless on (job, queue) yunikorn_queue_resource{state="allocated"} > 0
          unless on (job, queue) increase(raykorn_queue_allocations_total{state="allocated"}[5m]) > 0
          unless on (job, queue) raykorn_queue_budget_spent == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has had work waiting for an hour, and has run nothing."
          description: >-
            Run `raykorn jobs --queue {{ $labels.queue }} --state pending`, then `raykorn why JOB`.

      - alert: RaykornLongWaits
        expr: |
          1 - sum by (job) (increase(raykorn_wait_seconds_bucket{le="21600.0"}[1h]))
            / sum by (job) (increase(raykorn_wait_seconds_bucket{le="+Inf"}[1h]))
          > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the last hour's allocations had waited more than 6
            hours.
          description: >-
            Run `raykorn queues` to see where work waits, and `raykorn usage --since 1d` for who has
            had the capacity.

      - alert: RaykornManyPreemptions
        expr: |
          round(sum by (job, queue) (increase(raykorn_queue_allocations_total{state="preempted"}[1h])))
          > 100
        labels: {severity: warning}
        annotations:
          summary: About {{ $value }} tasks of {{ $labels.queue }} were preempted in the last hour.
          description: >-
            Run `raykorn queues` to compare its use with its guarantee. A larger guarantee, or
            raykorn.preemption.minruntime, lets its tasks run for longer.

      # A budget of zero is a ban, and so is left out.
      - alert: RaykornBudgetNearlySpent
        expr: |
          max by (job, queue, resource) (
            raykorn_queue_budget_hours{state="used"}
              / ignoring (state) (raykorn_queue_budget_hours{state="max"} > 0)
          ) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.queue }} has used {{ $value | humanizePercentage }} of its budget of
            {{ $labels.resource }}.
          description: >-
            Once it is spent, nothing that needs this resource starts there. Run `raykorn queues` for
            what is left, and `raykorn usage --since 30d` for who has used it.
