"""YuniKorn's scenarios and its verdicts on configurations, replayed against the core."""

import json
from pathlib import Path

import pytest
import yaml

from raykorn.actors.core.partition import Partition
from raykorn.cluster.tools.replay import replay
from raykorn.protocol.errors import BadInput
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.scenario import Expect, read_scenario

HERE = Path(__file__).parent
DIFFERING = sorted(HERE.glob("differs/*.json"))
SCENARIOS = sorted({*HERE.glob("*/*.json"), *HERE.glob("*/*.yaml")} - set(DIFFERING))
OUR_ANSWERS = yaml.safe_load((HERE / "differences.yaml").read_text())
VERDICTS = [json.loads(line) for line in (HERE / "config-verdicts.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_scenario_holds(path):
    scenario = read_scenario(path)
    assert any(isinstance(step, Expect) for step in scenario.steps)
    assert replay(scenario, path.name) == []


@pytest.mark.parametrize("path", DIFFERING, ids=lambda path: path.stem)
def test_we_keep_our_own_answer_where_yunikorns_differs(path):
    assert replay(read_scenario(path), path.name) == OUR_ANSWERS[path.stem]


@pytest.mark.parametrize("name", ["kept-all-zero-max", "kept-gpu-zero-max"])
def test_a_maximum_that_only_we_enforce_gets_a_warning(name):
    config = read_scenario(HERE / "differs" / f"{name}.json").config
    (warning,) = load_queues(config, "queues.yaml").warnings
    assert "resources.max: is all zeros" in warning
    assert "YuniKorn ignores" in warning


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
