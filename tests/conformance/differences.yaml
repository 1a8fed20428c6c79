# Our answer to each scenario in differs/, wherever it is not the one that the scenario expects.
kept-all-zero-max:
- 'step 4: state[j] is Accepted, expected Running'
- 'step 4: prefix_allocations[j] is 0, expected 3'
- 'step 4: node_allocations[n1] is 0, expected 3'
kept-gpu-zero-max:
- 'step 4: state[j] is Accepted, expected Running'
- 'step 4: prefix_allocations[j] is 0, expected 1'
- 'step 4: node_allocations[n1] is 0, expected 1'
kept-illegal-user-name:
- 'step 2: accepted[j] is True, expected False'
kept-quota-cut-on-first-max:
- 'step 6: prefix_allocations[j] is 2, expected 4'
- 'step 6: node_allocations[n1] is 2, expected 4'
- 'step 6: preempted[root] is 2, expected 0'
- 'step 6: preempted[root.a] is 2, expected 0'
kept-quota-cut-rounds-up:
- 'step 6: prefix_allocations[j] is 1, expected 2'
- 'step 6: node_allocations[n1] is 1, expected 2'
- 'step 6: preempted[root] is 1, expected 0'
- 'step 6: preempted[root.a] is 1, expected 0'
kept-quota-cut-stops-at-smaller-excess:
- 'step 6: prefix_allocations[j] is 1, expected 3'
- 'step 6: node_allocations[n1] is 1, expected 3'
- 'step 6: preempted[root] is 3, expected 1'
- 'step 6: preempted[root.a] is 3, expected 1'
kept-recovery-queue-takes-root-template:
- 'step 4: prefix_allocations[j] is 2, expected 1'
- 'step 4: node_allocations[n1] is 2, expected 1'
kept-reload-parent-to-leaf:
- 'step 3: reload_ok is False, expected True'
kept-removed-queue-keeps-limits:
- 'step 5: prefix_allocations[j] is 1, expected 3'
- 'step 5: node_allocations[n1] is 1, expected 3'
kept-shrunk-node-overcommits-cluster:
- 'step 7: prefix_allocations[late] is 1, expected 0'
- 'step 7: node_allocations[n2] is 1, expected 0'
kept-state-after-withdrawn-ask:
- 'step 5: state[j] is Accepted, expected Running'
kept-uppercase-root-prefix:
- 'step 2: queue[j] is root.a, expected root.root_dot_a'
yk-common-parent-offset-preempts-higher:
- 'step 7: state[w] is Accepted, expected Running'
- 'step 7: prefix_allocations[h] is 2, expected 1'
- 'step 7: prefix_allocations[w] is 0, expected 1'
- 'step 7: preempted[root] is 0, expected 1'
- 'step 7: preempted[root.p] is 0, expected 1'
- 'step 7: preempted[root.p.hog] is 0, expected 1'
yk-filter-deny-in-capitals:
- 'step 2: queue[j] is root.b, expected root.a'
yk-fixed-rule-panic: []
yk-foreign-leaves-node-order-stale:
- 'step 6: node_allocations[n1] is 0, expected 1'
- 'step 6: node_allocations[n2] is 1, expected 0'
yk-group-slot-leaks:
- 'step 8: state[k] is Running, expected Accepted'
- 'step 8: prefix_allocations[k] is 1, expected 0'
- 'step 8: node_allocations[n1] is 1, expected 0'
yk-limit-moved-to-child-is-lost:
- 'step 5: prefix_allocations[j] is 1, expected 3'
- 'step 5: node_allocations[n1] is 1, expected 3'
yk-limit-on-capitalised-queue:
- 'step 4: prefix_allocations[j] is 1, expected 3'
- 'step 4: node_allocations[n1] is 1, expected 3'
yk-new-group-limit-ignores-running:
- 'step 7: state[k] is Accepted, expected Running'
- 'step 7: prefix_allocations[k] is 0, expected 2'
- 'step 7: node_allocations[n1] is 2, expected 4'
yk-placeholder-granted-after-timeout:
- 'step 6: placeholders[j] is 0, expected 1'
- 'step 6: prefix_allocations[ph] is 0, expected 1'
- 'step 6: node_allocations[n1] is 2, expected 3'
yk-removed-wildcard-limit-stays:
- 'step 5: prefix_allocations[j] is 3, expected 1'
- 'step 5: node_allocations[n1] is 3, expected 1'
yk-revived-app-passes-group-maxapps:
- 'step 8: prefix_allocations[again] is 0, expected 1'
- 'step 8: node_allocations[n1] is 1, expected 2'
yk-root-maxapps-not-reloaded:
- 'step 7: state[k] is Running, expected Accepted'
- 'step 7: prefix_allocations[k] is 1, expected 0'
- 'step 7: node_allocations[n1] is 2, expected 1'
yk-root-offset-blocks-preemption:
- 'step 7: state[w] is Running, expected Accepted'
- 'step 7: prefix_allocations[h] is 1, expected 2'
- 'step 7: prefix_allocations[w] is 1, expected 0'
- 'step 7: preempted[root] is 1, expected 0'
- 'step 7: preempted[root.hog] is 1, expected 0'
yk-unforced-app-enters-recovery-queue:
- 'step 2: accepted[j] is False, expected True'
- 'step 2: queue[j] is None, expected root.@recovery@'
- 'step 2: state[j] is Rejected, expected New'
