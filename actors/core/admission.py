"""Gives a new application its queue, or refuses it with the reason."""

from raykorn.actors.core.model.ledger import limits_on
from raykorn.actors.core.model.nodes import NodeIndex
from raykorn.actors.core.model.queues import Queue, QueueTree
from raykorn.actors.core.policies.placement.chain import Placement, Refusal
from raykorn.protocol.messages import AddApp, Demand
from raykorn.protocol.queues.config import RECOVERY_QUEUE, QueueConfig, Rule
from raykorn.protocol.resources import Resources, exceeding, show, show_amount, times, total


def choose_queue(
    tree: QueueTree, rules: list[Rule], app: AddApp, groups: list[str]
) -> tuple[str, list[str]]:
    """The leaf's path, and what the submitter should know of the choice."""
    if app.placed:
        nearest = tree.nearest(app.queue)
        still_a_leaf = nearest.leaf == (nearest.path == app.queue)
        return (app.queue if still_a_leaf else RECOVERY_QUEUE), []
    placement = Placement(tree, app, groups)
    path = placement.choose(rules)
    if not (app.queue and placement.misses):
        return path, []
    if placement.by_default and app.demands and not rules:
        raise placement.refusal()  # a job's mistyped queue should not quietly become the default
    return path, [f"placed in {path}, as {'; '.join(placement.misses)}"]


def check_size(app: AddApp, groups: list[str], leaf: Queue, config: QueueConfig) -> None:
    """Refuse what could not start even in an empty queue. `config` is the leaf's, with tags."""
    maxima = [(leaf.title, config.max), *((q.title, q.max) for q in leaf.chain[1:])]
    if app.task_groups:
        if leaf.policy.app_order != "fifo":
            raise Refusal(f"task groups need a fifo queue, and {leaf.path} is not one")
        _check("the gang needs", app.task_groups.total, maxima)
    for queue, (kind, name), limit in limits_on(leaf, app.user, groups) if app.demands else ():
        maxima.append((f"{kind} {name} in {queue.title}", limit.max))
    for together in app.demands:
        count = sum(demand.count for demand in together)
        who = f"the gang of {count} needs" if count > 1 else "a task needs"
        _check(who, total(times(demand.resources, demand.count) for demand in together), maxima)


def _check(who: str, needed: Resources, maxima: list[tuple[str, Resources]]) -> None:
    for title, most in maxima:
        for name in exceeding(needed, most):
            wanted, allowed = show({name: needed[name]}), show_amount(name, most[name])
            raise Refusal(f"{who} {wanted}, but the maximum of {title} is {allowed}")


def misfit(together: list[Demand], nodes: NodeIndex) -> str:
    """Why the present nodes could not hold all this even if they were empty, if so."""
    if alone := next(filter(None, (_misfit(demand, nodes) for demand in together)), ""):
        return alone
    needed = total(times(demand.resources, demand.count) for demand in together)
    for name in exceeding(needed, nodes.capacity):
        wanted, present = show({name: needed[name]}), show_amount(name, nodes.capacity[name])
        return f"the gang needs {wanted}, and the present nodes have {present}"
    return ""


def _misfit(demand: Demand, nodes: NodeIndex) -> str:
    places, largest, matching = 0, dict.fromkeys(demand.resources, 0), False
    for node in nodes.by_name.values():
        if node.drained or not demand.selector.items() <= node.labels.items():
            continue
        matching = True
        places += min(node.capacity.get(n, 0) // amount for n, amount in demand.resources.items())
        if places >= demand.count:
            return ""
        largest = {name: max(most, node.capacity.get(name, 0)) for name, most in largest.items()}
    labels = ", ".join(f"{name}={value}" for name, value in demand.selector.items())
    kind = f"node with {labels}" if labels else "node"
    if not matching:
        return f"there is no {kind} that takes work"
    if places:
        return f"the present nodes can hold only {places} of the gang's {demand.count} members"
    if short := exceeding(demand.resources, largest):
        wanted = show({name: demand.resources[name] for name in short})
        return f"no {kind} has {wanted}; the largest has {show({n: largest[n] for n in short})}"
    return f"no {kind} has all of {show(demand.resources)}"
