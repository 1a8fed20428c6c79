"""Other resource managers, through a real gRPC client, beside the built-in shim."""

import json
import subprocess
import sys
import time
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import grpc
import pytest

from raykorn.actors.core.si.resource_manager import UNREAD
from raykorn.cluster.tools.replay import play
from raykorn.protocol import si
from raykorn.protocol.scenario import Wait, read_scenario
from tests.cluster.api.si_client import OWN, Client, OverGrpc, resource
from tests.cluster.live import Cluster, eventually
from tests.conformance.test_conformance import HERE


def waits(scenario):
    return [step.seconds for step in scenario.steps if isinstance(step, Wait)]


SHORTEST_TIMER, LONGEST_WAIT = 1, 5
SCENARIOS = [
    scenario
    for scenario in map(read_scenario, sorted(HERE.glob("*/*.json")))
    if max(waits(scenario), default=0) <= LONGEST_WAIT
]
ONE = {"vcore": 1000}


def config(name):
    return json.dumps({"partitions": [OWN, OWN | {"name": name}]})


def bring(client, partition, cpus, asks):
    """A node, an application and its asks, each with its node if it runs already."""
    here = {"partitionName": partition, "applicationID": "app"}
    node = {"nodeID": "n", "action": 1, "schedulableResource": resource({"vcore": cpus * 1000})}
    client.send(si.NODE, nodes=[node | {"attributes": {"si/node-partition": partition}}])
    client.send(si.APPLICATION, new=[here | {"queueName": "root.default", "ugi": {"user": "u"}}])
    heard = client.catch_up(si.NODE) + client.catch_up(si.APPLICATION)
    each = here | {"resourcePerAlloc": resource(ONE)}
    client.send(
        si.ALLOCATION,
        allocations=[each | {"allocationKey": k, "nodeID": n} for k, n in asks.items()],
    )
    return [field for field, _ in heard]


def allocated(cluster, partition):
    _, _, body = cluster.http("GET", f"/ws/v1/partition/{partition}/node/n")
    return json.loads(body).get("allocated", {}).get("vcore", 0) // 1000


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """With a task of its own, which no guest may disturb."""
    with Cluster(tmp_path_factory.mktemp("host")) as cluster:
        (cluster.folder / "queues.yaml").write_text(json.dumps({"partitions": [OWN]}))
        cluster.configure(extra="partition: own")
        cluster.up()
        job, _ = cluster.hold("own")
        yield cluster
        assert cluster.get("/audit")["differences"] == []
        cluster.finish("own", job)


@pytest.mark.ray
def test_the_conformance_scenarios_hold(host):
    def outcome(scenario, id):
        """Steps are meant to take no time. If a timer could overtake them, a failure is void."""
        with Client(host, id) as client:
            manager = OverGrpc(host, client, scenario.config)
            began = time.monotonic()
            failures = play(scenario, manager, "")
        lag = time.monotonic() - began - sum(waits(scenario))
        void = failures and waits(scenario) and lag > SHORTEST_TIMER
        return {} if void else {scenario.name: failures}

    def run(scenarios, id):
        return [outcome(scenario, id) for scenario in scenarios]

    with ThreadPoolExecutor(6) as pool:  # so that their waits overlap
        shares = [pool.submit(run, SCENARIOS[n::6], f"rm{n}") for n in range(6)]
    found = ChainMap(*(one for share in shares for one in share.result()))
    for scenario in SCENARIOS:
        if scenario.name not in found:
            found |= eventually(partial(outcome, scenario, "alone"))
    assert dict(found) == {scenario.name: [] for scenario in SCENARIOS}
    assert len(SCENARIOS) > 40


@pytest.mark.ray
def test_a_partition_has_one_owner_and_every_call_needs_a_token(host):
    tokens = {
        role: host.run("token", "create", role, "--role", role).stdout.strip()
        for role in ("reader", "user")
    }
    with Client(host, "first") as first, Client(host, "second") as second:
        first.register(config("taken"))
        assert bring(first, "taken", 1, {}) == ["accepted"] * 2
        assert code_of(lambda: second.register(config("taken"))) == grpc.StatusCode.INVALID_ARGUMENT
        second.register(config("free"))
        assert bring(second, "taken", 1, {}) + bring(second, "own", 1, {}) == ["rejected"] * 4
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
    keys = [f"{number:0200}" for number in range(10 * UNREAD)]
    with Client(host, "slow") as client:
        client.register(config("slow"))
        bring(client, "slow", len(keys), dict.fromkeys(keys, ""))
        eventually(lambda: allocated(host, "slow") > UNREAD)
        host.run("run", "--", "true")
        assert allocated(host, "slow") < len(keys)
        granted = []
        while len(granted) < len(keys):
            granted += [one.allocationKey for one in next(client.responses[si.ALLOCATION]).new]
        assert granted == keys


@pytest.mark.ray
def test_a_core_restart_closes_the_streams_and_registering_again_recovers(host):
    with Client(host, "back") as client:
        client.register(config("back"))
        bring(client, "back", 2, {"a": ""})
        assert next(client.responses[si.ALLOCATION]).new[0].nodeID == "n"
        host.kill("core")
        for responses in client.responses.values():
            assert code_of(lambda r=responses: list(r)) == grpc.StatusCode.UNAVAILABLE
    with Client(host, "back") as client:
        client.register(config("back"))
        bring(client, "back", 2, {"a": "n", "b": "", "c": ""})
        eventually(lambda: allocated(host, "back") == 2)
        assert [one.allocationKey for _, one in client.catch_up(si.ALLOCATION)] == ["a", "b"]


def test_the_compiled_interface_is_that_of_the_proto_file(tmp_path):
    folder = Path(si.__file__).parent
    options = [f"-I{folder}", f"--descriptor_set_out={tmp_path / 'out'}", "si.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], check=True)
    assert (tmp_path / "out").read_bytes() == (folder / "si.binpb").read_bytes()
