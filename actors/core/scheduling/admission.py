"""Gives a new application its queue, or refuses it with the reason."""

from raykorn.actors.core.model.queues import Queue, QueueTree, limits_on
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.placement.chain import Refusal, RuleChain
from raykorn.protocol.errors import quote
from raykorn.protocol.messages import AddApp
from raykorn.protocol.queues.config import RECOVERY_QUEUE, QueueConfig, Rule
from raykorn.protocol.resources import Resources, exceeding, show, show_amount, times, total


def choose_queue(
    tree: QueueTree, rules: list[Rule], app: AddApp, groups: list[str]
) -> tuple[str, list[str]]:
    """The leaf's path, and warnings for the submitter about the choice."""
    if app.placed:
        # Its queue must be a leaf, or else be missing from below a parent.
        nearest = tree.nearest(app.queue)
        can_be_a_leaf = nearest.leaf if nearest.path == app.queue else not nearest.leaf
        return (app.queue if can_be_a_leaf else RECOVERY_QUEUE), []
    chain = RuleChain(tree, app, groups)
    path = chain.choose(rules)
    if not (app.queue and chain.misses):
        return path, []
    if chain.by_default and app.demands and not rules:
        raise chain.refusal()  # a job's mistyped queue should not quietly become the default
    return path, [f"placed in {path}, as {'; '.join(chain.misses)}"]


def confirm_queue(tree: QueueTree, rules: list[Rule], app: AddApp, groups: list[str]) -> str:
    """The path of the leaf that it names. Unlike a submission, a move takes no other."""
    chain = RuleChain(tree, app, groups)
    path, named = chain.choose(rules), app.queue.lower()
    if f".{path}".endswith(f".{named}"):
        return path
    if chain.misses:
        raise chain.refusal()
    raise Refusal(f"the placement rules put this job in {path}, and not in {quote(named)}")


def check_policies(policies: Policies, app: AddApp, leaf: Queue) -> None:
    for policy in policies:
        if reason := policy.refuses(app, leaf):
            raise Refusal(reason)


def check_size(app: AddApp, groups: list[str], leaf: Queue, config: QueueConfig) -> None:
    """Refuse what could not start even in an empty queue. `config` is the leaf's, with tags."""
    maxima = [(leaf.title, config.max), *((queue.title, queue.max) for queue in leaf.chain[1:])]
    if app.task_groups:
        _check("the gang", app.task_groups.total, maxima)
    if app.demands:
        for queue, (kind, name), limit in limits_on(leaf, app.user, groups):
            maxima.append((f"{kind} {name} in {queue.title}", limit.max))
    for together in app.demands:
        count = sum(demand.count for demand in together)
        needed = total(times(demand.resources, demand.count) for demand in together)
        _check(f"the gang of {count}" if count > 1 else "a task", needed, maxima)


def _check(who: str, needed: Resources, maxima: list[tuple[str, Resources]]) -> None:
    for title, maximum in maxima:
        for name in exceeding(needed, maximum):
            wanted, allowed = show({name: needed[name]}), show_amount(name, maximum[name])
            raise Refusal(f"{who} needs {wanted}, but the maximum of {title} is {allowed}")
