"""Other resource managers, through a real gRPC client, beside the built-in shim."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from raykorn.actors.core.si.resource_manager import MAX_UNREAD_FOR_GRANTS
from raykorn.cluster.tools.replay import play, replay
from raykorn.protocol import si
from raykorn.protocol.scenario import Wait, read_scenario
from tests.cluster.api.si_client import OWN, Client, resource
from tests.cluster.api.si_scenarios import OnVirtualClock, OverGrpc
from tests.cluster.live import Cluster
from tests.conformance.test_conformance import DIFFERING, HERE
from tests.support import eventually

SCENARIOS = [read_scenario(path) for path in sorted({*HERE.glob("*/*.json")} - {*DIFFERING})]
LONGEST_REAL_WAIT = 5
STALL = 25  # seconds; less than the default timers, of which the shortest is 30
ONE = {"vcore": 1000}


def can_play_in_real_time(scenario):
    """Whether its waits are short, and it still holds if the machine stalls after any step."""
    steps = scenario.steps
    if any(isinstance(step, Wait) and step.seconds > LONGEST_REAL_WAIT for step in steps):
        return False
    stall = Wait(op="wait", seconds=STALL)
    stalled = ([*steps[:n], stall, *steps[n:]] for n in range(1, len(steps)))
    return not any(replay(scenario.model_copy(update={"steps": s}), "") for s in stalled)


def config(name):
    return json.dumps({"partitions": [OWN, OWN | {"name": name}]})


def set_up(client, partition, cpus, asks):
    """Send a node, an application and its asks. An ask names its node if it already runs."""
    here = {"partitionName": partition, "applicationID": "app"}
    node = {"nodeID": "n", "action": 1, "schedulableResource": resource({"vcore": cpus * 1000})}
    client.send(si.NODE, nodes=[node | {"attributes": {"si/node-partition": partition}}])
    client.send(si.APPLICATION, new=[here | {"queueName": "root.default", "ugi": {"user": "u"}}])
    responses = client.catch_up(si.NODE) + client.catch_up(si.APPLICATION)
    each = here | {"resourcePerAlloc": resource(ONE)}
    client.send(
        si.ALLOCATION,
        allocations=[each | {"allocationKey": k, "nodeID": n} for k, n in asks.items()],
    )
    return [field for field, _ in responses]


def allocated(cluster, partition):
    _, _, body = cluster.http("GET", f"/ws/v1/partition/{partition}/node/n")
    return json.loads(body).get("allocated", {}).get("vcore", 0) // 1000


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


@pytest.fixture(scope="session")
def with_own_partition(tmp_path_factory):
    """The built-in shim runs a task there, which no other resource manager may disturb."""
    with Cluster(tmp_path_factory.mktemp("host")) as cluster:
        (cluster.folder / "queues.yaml").write_text(json.dumps({"partitions": [OWN]}))
        cluster.configure(extra="partition: own")
        cluster.up()
        job, _ = cluster.hold("own")
        yield cluster
        cluster.audit()
        cluster.finish("own", job)


@pytest.fixture
def host(with_own_partition):
    return with_own_partition


def test_the_conformance_scenarios_hold_through_the_interface_on_a_virtual_clock():
    found = {s.name: play(s, OnVirtualClock(s.config), "") for s in SCENARIOS}
    assert found == {scenario.name: [] for scenario in SCENARIOS}
    assert len(SCENARIOS) > 40


@pytest.mark.ray
@pytest.mark.parametrize(
    "every", [pytest.param(6, id="a sample"), pytest.param(1, id="all", marks=pytest.mark.long)]
)
def test_the_conformance_scenarios_that_tolerate_delays_hold_over_grpc(host, every):
    scenarios = list(filter(can_play_in_real_time, SCENARIOS[::every]))

    def play_all(share, id):
        failures = {}
        for scenario in share:
            with Client(host, id) as client:
                manager = OverGrpc(host, client, scenario.config)
                failures[scenario.name] = play(scenario, manager, "")
        return failures

    with ThreadPoolExecutor(6) as pool:  # so that their waits overlap
        shares = [pool.submit(play_all, scenarios[n::6], f"rm{n}") for n in range(6)]
    found = {name: failures for share in shares for name, failures in share.result().items()}
    assert found == {scenario.name: [] for scenario in scenarios}
    assert len(scenarios) > 40 // every


@pytest.mark.ray
def test_a_partition_has_one_owner_and_every_call_needs_a_token(host):
    tokens = {role: host.create_token(role, role=role) for role in ("reader", "user")}
    with Client(host, "first") as first, Client(host, "second") as second:
        first.register(config("taken"))
        assert set_up(first, "taken", 1, {}) == ["accepted"] * 2
        assert code_of(lambda: second.register(config("taken"))) == grpc.StatusCode.INVALID_ARGUMENT
        second.register(config("free"))
        assert set_up(second, "taken", 1, {}) + set_up(second, "own", 1, {}) == ["rejected"] * 4
    for token, code in (
        ("wrong", "UNAUTHENTICATED"),
        *((t, "PERMISSION_DENIED") for t in tokens.values()),
    ):
        with Client(host, "first", token) as client:
            assert code_of(lambda c=client: c.register(config("taken"))).name == code
    with Client(host, "stranger") as client:
        assert code_of(lambda: client.catch_up(si.NODE)) == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.ray
def test_a_slow_reader_holds_back_its_own_grants_and_loses_none(host):
    keys = [f"{number:0200}" for number in range(10 * MAX_UNREAD_FOR_GRANTS)]
    with Client(host, "slow") as client:
        client.register(config("slow"))
        set_up(client, "slow", len(keys), dict.fromkeys(keys, ""))
        eventually(lambda: allocated(host, "slow") > MAX_UNREAD_FOR_GRANTS)
        host.wait(host.submit("true"))
        assert allocated(host, "slow") < len(keys)
        granted = []
        while len(granted) < len(keys):
            granted += [one.allocationKey for one in next(client.responses[si.ALLOCATION]).new]
        assert granted == keys


@pytest.mark.ray
def test_a_core_restart_closes_the_streams_and_registering_again_recovers(host):
    with Client(host, "back") as client:
        client.register(config("back"))
        set_up(client, "back", 2, {"a": ""})
        assert next(client.responses[si.ALLOCATION]).new[0].nodeID == "n"
        host.kill("core")
        for responses in client.responses.values():
            assert code_of(lambda r=responses: list(r)) == grpc.StatusCode.UNAVAILABLE
    with Client(host, "back") as client:
        client.register(config("back"))
        set_up(client, "back", 2, {"a": "n", "b": "", "c": ""})
        eventually(lambda: allocated(host, "back") == 2)
        assert [one.allocationKey for _, one in client.catch_up(si.ALLOCATION)] == ["a", "b"]


def test_the_compiled_interface_is_that_of_the_proto_file(tmp_path):
    folder = Path(si.__file__).parent
    options = [f"-I{folder}", f"--descriptor_set_out={tmp_path / 'out'}", "si.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], check=True)
    assert (tmp_path / "out").read_bytes() == (folder / "si.binpb").read_bytes()
