"""Warnings of what is legal in a queues.yaml but almost surely wrong, and hints in refusals."""

from pathlib import Path

import pytest

from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.load import load_queues
from tests.actors.core.harness import Harness

CREATES = "placementrules: [{name: provided, create: true}],"


def load(queues, extra=""):
    return load_queues(f"partitions: [{{{extra} queues: [{queues}]}}]", "f")


def warnings(queues, extra=""):
    return [line.removeprefix("f:1: queue ") for line in load(queues, extra).warnings]


@pytest.mark.parametrize(
    ("queues", "extra", "expected"),
    [
        ("{name: a}, {name: b, submitacl: ' ml'}", "", ["root.a: nobody may submit to it"]),
        ("{name: a, submitacl: ' '}", "", ["root.a: nobody may submit to it"]),
        ("{name: a, adminacl: mei, queues: [{name: b, queues: [{name: c}]}]}", "", []),
        ("{name: a, queues: [{name: b, submitacl: ines}]}", CREATES, []),
        ("{name: a, parent: true}", CREATES, ["root.a: nobody may submit below it"]),
        ("{name: a, parent: true, submitacl: ' ml'}", CREATES, []),
        ("{name: a, parent: true, submitacl: ' ml'}", "", ["root.a: takes no jobs"]),
        ("{name: root, submitacl: '*'}", CREATES, []),
        (
            "{name: root, submitacl: '*', queues: [{name: a, submitacl: ' ml', adminacl: mei}]}",
            "",
            ["root.a: submitacl: keeps nobody out, as root admits everyone"],
        ),
        ("{name: root, submitacl: mei, queues: [{name: a, submitacl: ' ml'}]}", "", []),
    ],
)
def test_a_queue_that_is_closed_or_open_by_mistake_is_named(queues, extra, expected):
    found = warnings(queues, extra)
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("quantity", "warning"),
    [
        ("memory: 16", "'16' is 16 bytes; give a unit such as 16Gi"),
        ("memory: 64000", "is 64,000 bytes"),
        ("vcore: 500M", "'500M' is 500,000,000 CPUs"),
        ("nvidia.com/gpu: 16Gi", "GPUs"),
        ("gpu-hours: 500", "property raykorn.budget.gpu, as in"),
        ("nvidia.com/GPUHours: 500", "property raykorn.budget.gpu, as in"),
        ("cpu_hours: 500", "property raykorn.budget.cpu, as in"),
        ("budget: 500", "raykorn.budget.gpu or raykorn.budget.cpu"),
        ("walltime: 3600", "raykorn.timelimit.max"),
        ("maxapplications: 3", "set maxapplications beside"),
    ],
)
def test_a_quantity_that_means_something_else_gets_a_warning_wherever_it_is(quantity, warning):
    for setting in (
        f"resources: {{max: {{{quantity}}}}}",
        f"parent: true, childtemplate: {{resources: {{guaranteed: {{{quantity}}}}}}}",
        f"limits: [{{users: [ines], maxresources: {{{quantity}}}}}]",
    ):
        (only,) = warnings(f"{{name: q, submitacl: '*', {setting}}}", CREATES)
        assert warning in only


def test_a_budget_among_the_resources_is_explained_even_if_its_amount_is_an_error():
    with pytest.raises(BadInput, match=r"not a whole number.*raykorn\.budget\.gpu"):
        load("{name: q, resources: {max: {gpu-hours: 500h}}}")


def test_ordinary_quantities_and_the_examples_get_none():
    quantities = "memory: 0, vcore: 2k, pods: 110, hugepages-2Mi: 1Gi, threads: 4, licence: 1"
    assert warnings(f"{{name: q, submitacl: '*', resources: {{max: {{{quantities}}}}}}}") == []
    for name in ("queues.yaml", "recommended.yaml"):
        text = (Path(__file__).parents[2] / "examples" / name).read_text()
        assert load_queues(text, name).warnings == []


def refusal(acl, groups):
    core = Harness()
    config = load(f"{{name: ml, {acl}, queues: [{{name: a}}]}}").partition("default")
    core.send(m.Reload(1, config))
    core.app("x", queue="root.ml.a", groups=groups)
    return next((message.reason for message in core.decided(m.Rejected)), None)


@pytest.mark.parametrize(
    ("acl", "meant"),
    [
        ("submitacl: ml", 'submitacl: " ml"'),
        ("submitacl: 'omar,ml web'", 'submitacl: "omar web,ml"'),
        ("adminacl: ml", 'adminacl: " ml"'),
    ],
)
def test_a_refusal_shows_how_to_write_a_group_that_an_acl_names_as_a_user(acl, meant):
    reason = refusal(acl, ["staff", "ml"])
    assert "of root.ml names the group ml as a user" in reason
    assert f"as in {meant})" in reason
    assert refusal(meant, ["staff", "ml"]) is None
    assert refusal(acl, ["staff"]) == "no submitacl lets user ines into queue root.ml.a"
