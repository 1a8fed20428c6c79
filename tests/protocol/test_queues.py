"""Reading, checking and comparing queues.yaml."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
import yaml

from raykorn.actors.core.partition import Partition
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.changes import summarize, with_draining
from raykorn.protocol.queues.load import RECOMMENDED, load_queues
from tests.actors.core.harness import Harness, partition_config

BROKEN = """\
partitions:
  - name: default
    placementrules:
      - name: lottery
      - name: tag
    queues:
      - name: ml
        maxApplications: 3
        submitacl: "ines  crew"
        resources:
          max: {memory: 6GB, vcore: 2}
          guaranteed: {vcore: 4}
      - name: web
        parent: perhaps
        childtemplate:
          resources:
            max: {vcore: 1.5}
"""


def test_every_error_comes_at_once_with_its_line_queue_and_cause():
    with pytest.raises(BadInput) as failure:
        load_queues(BROKEN, "q.yaml")
    expected = [
        "q.yaml:4: partition default: placementrules[0].name: 'lottery' is not one of",
        "q.yaml:5: partition default: placementrules[1].value: a tag rule needs a value",
        "q.yaml:8: queue root.ml: maxApplications: unknown key; did you mean maxapplications?",
        "q.yaml:9: queue root.ml: submitacl: 'ines  crew' must be",
        "q.yaml:11: queue root.ml: resources.max.memory: '6GB' is not",
        "q.yaml:12: queue root.ml: resources.guaranteed.vcore: 4 is above the queue's max, 2",
        "q.yaml:14: queue root.web: parent: must be true or false, not 'perhaps'",
        "q.yaml:17: queue root.web: childtemplate.resources.max.vcore: '1.5' is not",
    ]
    lines = str(failure.value).splitlines()
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("queue", "warning"),
    [
        ("properties: {preemption.delay: soon}", "'soon' is not a duration"),
        ("properties: {preemption.delay: 30}", "not a duration with a unit"),
        ("properties: {application.sort.polcy: fair}", "did you mean application.sort.policy?"),
        ("parent: false, queues: [{name: x}]", "a queue with children is a parent"),
        ("maxapplications: 0", "0 means no limit"),
        ("limits: [{users: [ines, '*'], maxapplications: 1}]", "gives every user this limit"),
        ("resources: {max: {cpu: 1}}", "did you mean vcore?"),
        ("resources: {max: {gpu: 1}}", "did you mean nvidia.com/gpu?"),
        ("resources: {max: {memroy: 1}}", "did you mean memory?"),
        ("submitacl: 'ines, omar'", "is read as groups"),
    ],
)
def test_what_yunikorn_lets_through_loads_with_a_warning(queue, warning):
    text = f"partitions:\n- queues:\n  - {{name: q, adminacl: mei, {queue}}}"
    (only,) = load_queues(text, "q.yaml").warnings
    assert only.startswith("q.yaml:3: queue root.q: ")
    assert warning in only


def test_the_short_node_sort_policy_of_yunikorns_manual_is_accepted():
    assert (
        partition_config("[{name: q}]", "nodesortpolicy: binpacking,").node_policy == "binpacking"
    )


def test_a_pattern_that_would_backtrack_cannot_stall_placement():
    rule = "placementrules: [{name: fixed, value: q, filter: {users: ['(a+)+$']}}],"
    core = Harness(extra=rule)
    core.send(m.AddApp("x", "a" * 5000 + "!"), m.AddApp("y", "aaa"))
    assert [type(decision) for decision in core.decisions[1:]] == [m.Rejected, m.Accepted]


@pytest.mark.parametrize(
    ("extra", "queue", "message"),
    [
        (f"placementrules: [{{name: fixed, value: root{'.a' * 99_999}}}],", "", "nest at most"),
        (
            "",
            f"resources: {{max: {{{', '.join(f'r{n}: 1' for n in range(9999))}}}}}",
            "more than 64",
        ),
        (
            f"limits: [{{limit: &a {'x' * 400_000}}}{', {limit: *a}' * 999}],",
            "",
            "aliases expanded",
        ),
    ],
    ids=["a deep rule", "many resources", "a long alias"],
)
def test_a_file_that_would_stall_the_checks_is_refused_first(extra, queue, message):
    with pytest.raises(BadInput, match=message):
        partition_config(f"[{{name: q, {queue}}}]", extra)


def test_queues_nest_to_the_stated_depth_and_no_deeper():
    def nested(depth):
        return "[{name: q, queues: " * (depth - 1) + "[{name: q}]" + "}]" * (depth - 1)

    assert len(partition_config(nested(64)).queues) == 65
    with pytest.raises(BadInput, match="nest at most 64"):
        partition_config(nested(65))


def test_our_own_properties_are_checked_strictly():
    def load(name, value):
        return load_queues(
            f"partitions: [{{queues: [{{name: a, properties: {{{name}: {value}}}}}]}}]", "f"
        )

    with pytest.raises(
        BadInput, match=r"f:1: queue root\.a: .*'easy' is not one of node, backfill"
    ):
        load("raykorn.reservation", "easy")
    assert "raykorn.packing" in load("raykorn.packng", "gpu").warnings[0]
    assert load_queues(RECOMMENDED.read_text(), "f").warnings == []


def test_whatever_a_mangled_file_is_it_gives_a_message_or_loads():
    verdicts = Path(__file__).parents[1] / "conformance" / "config-verdicts.jsonl"
    valid = [json.loads(line) for line in verdicts.read_text().splitlines()]
    samples = [yaml.safe_load(verdict["config"]) for verdict in valid if verdict["valid"]]
    junk = [
        None,
        [],
        {},
        "",
        "x",
        "root",
        "*",
        -1,
        0,
        2**70,
        True,
        [None],
        [[]],
        {"name": []},
        "a.b",
    ]
    random, loaded = Random(0), 0

    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    for _ in range(600):
        data = copy.deepcopy(random.choice(samples))
        holder, key = random.choice(list(places(data)))
        holder[key] = copy.deepcopy(random.choice(junk))
        with suppress(BadInput):
            for config in load_queues(yaml.safe_dump(data), "q.yaml").partitions.values():
                Partition(config).handle(m.AddApp("a", "ines", queue="mill"), 0)
                loaded += 1
    assert 50 < loaded < 550


def test_a_change_is_summarized_and_a_busy_queue_drains():
    old = partition_config("[{name: a, resources: {max: {vcore: 2}}}, {name: busy}, {name: idle}]")
    new = partition_config(
        "[{name: a, resources: {max: {vcore: 4}}}, {name: fresh}]", "nodesortpolicy: binpacking,"
    )
    assert summarize(old, with_draining(new, old, ["root.busy"])) == [
        "partition: nodesortpolicy fair -> binpacking",
        "root.a: max 2 CPU -> 4 CPU",
        "root.busy: removed; it drains until its jobs end",
        "root.fresh: added",
        "root.idle: removed",
    ]
