"""YuniKorn's scenarios and its verdicts on configurations, replayed against the core."""

import json
from pathlib import Path

import pytest

from raykorn.actors.core.partition import Partition
from raykorn.cluster.tools.replay import replay
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.scenario import Expect, read_scenario

HERE = Path(__file__).parent
SCENARIOS = sorted([*HERE.glob("*/*.json"), *HERE.glob("*/*.yaml")])
VERDICTS = [json.loads(line) for line in (HERE / "config-verdicts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_scenario_holds(path):
    scenario = read_scenario(path)
    assert any(isinstance(step, Expect) for step in scenario.steps)
    assert replay(scenario, path.name) == []


def test_an_unmet_expectation_is_named():
    scenario = read_scenario(HERE / "scenarios" / "max-leaf.json")
    scenario.steps[3].allocations["a"] = 6
    assert replay(scenario, "x") == ["step 4: allocations[a] is 5, expected 6"]


@pytest.mark.parametrize("verdict", VERDICTS, ids=lambda verdict: verdict["name"])
def test_the_verdict_on_a_configuration_is_yunikorns(verdict):
    if verdict["valid"]:
        for config in load_queues(verdict["config"], "queues.yaml").partitions.values():
            assert len(Partition(config).state.tree.by_path) == len(config.queues)
    else:
        with pytest.raises(BadInput, match=r"^queues\.yaml:\d+: "):
            load_queues(verdict["config"], "queues.yaml")
