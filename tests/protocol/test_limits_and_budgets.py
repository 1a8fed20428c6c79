"""The queue properties for priorities, time limits and budgets."""

import pytest

from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.queues.properties import resolve_properties


def load(properties):
    queue = f"{{name: root, submitacl: '*', queues: [{{name: q, properties: {{{properties}}}}}]}}"
    return load_queues(f"partitions: [{{queues: [{queue}]}}]", "queues.yaml")


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        ("raykorn.budget.gpu: 500", "'500' needs a unit, as in 500h"),
        ("raykorn.budget.cpu: lots", "is not a duration"),
        ("raykorn.budget.period: monthly", "neither month nor a time"),
        ("raykorn.budget.period: 30", "neither month nor a time"),
        ("raykorn.budget.period: 400d", "up to 366d"),
        ("raykorn.timelimit.max: 60", "'60' needs a unit, as in 4h"),
        ("raykorn.timelimit.default: 0", "must be above zero"),
        ("raykorn.priority.max: high", "not a 32-bit whole number"),
    ],
)
def test_a_value_that_is_unclear_is_an_error(properties, cause):
    with pytest.raises(BadInput, match=f"queues.yaml:1: queue root.q: .*{cause}"):
        load(properties)


def test_a_default_above_the_maximum_gets_a_warning():
    (warning,) = load("raykorn.timelimit.default: 2d, raykorn.timelimit.max: 1-00:00:00").warnings
    assert warning.endswith("is above raykorn.timelimit.max, which jobs get instead")


@pytest.mark.parametrize(
    ("below", "is_warned"),
    [
        ("properties: {raykorn.timelimit.default: 2d}", True),
        ("parent: true, childtemplate: {properties: {raykorn.timelimit.default: 2d}}", True),
        ("properties: {raykorn.timelimit.default: 2d, raykorn.timelimit.max: none}", False),
        ("properties: {raykorn.timelimit.max: 1h}", False),
    ],
)
def test_a_default_is_compared_with_an_inherited_maximum(below, is_warned):
    limits = "{raykorn.timelimit.default: 4h, raykorn.timelimit.max: 1d}"
    root = f"{{name: root, submitacl: '*', properties: {limits}, queues: [{{name: q, {below}}}]}}"
    warnings = load_queues(f"partitions: [{{queues: [{root}]}}]", "queues.yaml").warnings
    assert sum("queue root.q" in text and "is above" in text for text in warnings) == is_warned


def test_limits_are_inherited_and_can_be_lifted_but_a_budget_is_only_shared():
    given = {"priority.max": "5", "timelimit.max": "1h", "budget.gpu": "2000000h"}
    parent = resolve_properties({f"raykorn.{name}": text for name, text in given.items()}, None)
    assert parent.budgets == {"nvidia.com/gpu": 2_000_000 * 3600}
    child = resolve_properties({"raykorn.timelimit.max": "none"}, parent)
    assert (child.max_priority, child.time_limit, child.budgets) == (5, None, {})
