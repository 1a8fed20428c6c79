"""The policies that every partition runs. A new policy is a file in this folder and a line here."""

from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.budgets import Budgets
from raykorn.actors.core.policies.fair_share import FairShareOverTime
from raykorn.actors.core.policies.interface import Policy
from raykorn.actors.core.policies.node_preferences import NodePreferences
from raykorn.actors.core.policies.node_reservations import NodeReservations
from raykorn.actors.core.policies.ordering import Ordering
from raykorn.actors.core.policies.packing import GpuPacking
from raykorn.actors.core.policies.preemption.policy import Preemption
from raykorn.actors.core.policies.queue_limits import QueueLimits
from raykorn.actors.core.policies.runtimes.policy import LearnedRuntimes
from raykorn.actors.core.policies.smallest_first import SmallestFirst
from raykorn.actors.core.policies.unlimited import UnlimitedTasks

# They are asked in this order. So a later policy's ranking replaces an earlier one's, and in a
# review, capacity is reserved only for the asks that preemption could not help.
POLICIES: list[type[Policy]] = [
    Ordering,  # YuniKorn's sort policies for queues, applications and nodes
    QueueLimits,  # raykorn.priority.max and raykorn.timelimit.max
    Budgets,  # raykorn.budget
    LearnedRuntimes,  # raykorn.runtime
    SmallestFirst,  # raykorn.order
    FairShareOverTime,  # raykorn.fairshare.halflife
    GpuPacking,  # raykorn.packing
    NodePreferences,  # a pod's preferred node affinity, and PreferNoSchedule
    UnlimitedTasks,  # how long the reservations below count on a task with no time limit
    Preemption,  # for a guarantee, a priority, a required node, and a lowered maximum
    Backfill,  # raykorn.reservation: backfill or strict
    NodeReservations,  # raykorn.reservation: node
]
