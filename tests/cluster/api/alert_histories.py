"""Made-up histories of the metrics, each with the alerts that it must raise."""

import math

from raykorn.protocol.resources import GPU, MEMORY
from tests.cluster.api.prometheus import GI

# A value is a number, None for no sample, or a function of the minute.

MINUTES = 180
ONSET = 100  # the minute at which a fault begins


def series(name, **labels):
    return tuple(sorted({"__name__": name, **labels}.items()))


def amount(queue, state, resource=GPU):
    return series("yunikorn_queue_resource", queue=queue, state=state, resource=resource)


def of_the_team(state, value, resource=GPU):
    """A parent includes its child."""
    return {amount(queue, state, resource): value for queue in ("root.ml", "root.ml.train")}


def budget(state):
    return series("raykorn_queue_budget_hours", queue="root.ml", state=state, resource=GPU)


def allocations(state):
    return series("raykorn_queue_allocations_total", queue="root.ml.train", state=state)


def waits(bound):
    return series("raykorn_wait_seconds_bucket", le=bound)


def nodes(state):
    return series("yunikorn_scheduler_node", state=state)


def turns(before, after, at=ONSET, until=math.inf):
    return lambda minute: after if at <= minute < until else before


def rises(per_minute):
    return lambda minute: per_minute * minute


def at_minute(value, minute):
    return value(minute) if callable(value) else value


UP, JOURNAL, CONFIG = map(series, ("up", "raykorn_journal_up", "raykorn_config_applied"))
CORE = series("raykorn_actor_up", actor="core")
SPENT = [series("raykorn_queue_budget_spent", queue=path) for path in ("root.ml", "root.ml.train")]
RESTARTS = series("raykorn_actor_restarts_total", actor="core")
OF_THE_CORE = {
    nodes("active"): 120,
    nodes("draining"): 5,
    nodes("decommissioned"): 40,
    amount("root.ml", "guaranteed"): 400,
    amount("root.ml", "guaranteed", MEMORY): 4000 * GI,
    **of_the_team("allocated", 400),
    **of_the_team("pending", 64),
    **of_the_team("allocated", 1000 * GI, MEMORY),  # far below its guarantee, but it has its GPUs
    **of_the_team("pending", 100 * GI, MEMORY),
    allocations("allocated"): rises(20),
    allocations("preempted"): rises(1),
    waits("21600.0"): rises(19),
    waits("+Inf"): rises(20),
    budget("max"): 1000,
    budget("used"): 890,
    **dict.fromkeys(SPENT, 0),
}
HEALTHY = {UP: 1, JOURNAL: 1, CONFIG: 1, CORE: 1, RESTARTS: 7, **OF_THE_CORE}
IDLE = {name: 0 for name in HEALTHY if name not in (UP, JOURNAL, CONFIG, CORE)}
HOLDS_NOTHING = of_the_team("allocated", turns(400, 0)) | of_the_team("allocated", 0, MEMORY)
STARVED = HOLDS_NOTHING | {allocations("allocated"): 5}
OUT_OF_BUDGET = STARVED | dict.fromkeys(SPENT, 1)


def missing(names, at=ONSET, until=math.inf):
    def of(name):
        return lambda minute: None if at <= minute < until else at_minute(HEALTHY[name], minute)

    return {name: of(name) for name in names}


def unscraped(at=ONSET, until=math.inf):
    return missing(HEALTHY, at, until) | {UP: turns(1, 0, at, until)}


def restarted_core():
    def of(counter):
        return lambda minute: None if minute == ONSET else counter(minute % ONSET)

    counters = {name: of(value) for name, value in OF_THE_CORE.items() if callable(value)}
    actor = {CORE: turns(1, 0, until=ONSET + 1), RESTARTS: turns(7, 8)}
    return missing(OF_THE_CORE, until=ONSET + 1) | counters | actor


class Case:
    """The alerts that must fire, and how each instance differs from a healthy one."""

    def __init__(self, alerts, *changes):
        self.alerts = {f"Raykorn{name}" for name in alerts.split()}
        self.instances = [HEALTHY | change for change in changes]


CASES = {
    "a busy cluster": Case("", {}),
    "an idle cluster": Case("", IDLE),
    "a standby that refuses scrapes": Case("", {}, unscraped(at=0)),
    "an idle standby that answers them": Case("", {}, IDLE | {budget("max"): 1000}),
    "a takeover": Case("", unscraped(), unscraped(at=0, until=ONSET + 1)),
    "no scheduler answers": Case("NotScraped", unscraped(), unscraped(at=0)),
    "the database is down": Case(
        "JournalUnreachable", {JOURNAL: turns(1, 0), CORE: turns(1, 0)} | missing(OF_THE_CORE)
    ),
    "the database fails over": Case("", {JOURNAL: turns(1, 0, until=ONSET + 1)}),
    "the core stays down": Case("ActorDown", {CORE: turns(1, 0)} | missing(OF_THE_CORE)),
    "the core restarts, and its counters with it": Case("", restarted_core()),
    "an actor restarts twice": Case("", {RESTARTS: turns(7, 9)}),
    "an actor keeps restarting": Case("ActorRestarting", {RESTARTS: lambda minute: minute // 4}),
    "the core does not answer": Case("CoreNotAnswering", missing(OF_THE_CORE)),
    "the leader's core does not answer": Case("CoreNotAnswering", missing(OF_THE_CORE), IDLE),
    "the core is briefly busy": Case("", missing(OF_THE_CORE, until=ONSET + 3)),
    "the ConfigMap is invalid": Case("ConfigNotApplied", {CONFIG: turns(1, 0)}),
    "a rack is lost": Case("NodesLost", {nodes("active"): turns(120, 112, at=MINUTES - 30)}),
    "one node is lost": Case("", {nodes("active"): turns(120, 119)}),
    "a rack is drained": Case(
        "", {nodes("active"): turns(120, 100), nodes("draining"): turns(5, 25)}
    ),
    "a queue is kept below its guarantee": Case(
        "QueueBelowGuarantee", of_the_team("allocated", turns(400, 300))
    ),
    "a queue soon gets its guarantee back": Case(
        "", of_the_team("allocated", turns(400, 300, until=ONSET + 20))
    ),
    "a queue wants no more": Case(
        "", STARVED | of_the_team("pending", 0) | of_the_team("pending", 0, MEMORY)
    ),
    "a queue gets nothing": Case("QueueBelowGuarantee QueueStarved", STARVED),
    "a queue's tasks all end between scrapes": Case("QueueBelowGuarantee", HOLDS_NOTHING),
    "a queue starts nothing while its tasks run on": Case("", {allocations("allocated"): 5}),
    "many waits are long": Case("LongWaits", {waits("21600.0"): rises(17)}),
    "many tasks are preempted": Case("ManyPreemptions", {allocations("preempted"): rises(2)}),
    "a budget is nearly spent": Case("BudgetNearlySpent", {budget("used"): turns(890, 910)}),
    "a budget is spent": Case("BudgetNearlySpent", OUT_OF_BUDGET | {budget("used"): 1001}),
    "a budget is zero": Case("", OUT_OF_BUDGET | {budget("max"): 0}),
}
