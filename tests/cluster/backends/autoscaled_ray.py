"""Runs a backlog on Ray's real autoscaler v2, whose fake provider starts nodes on this machine.

`test_autoscaler.py` runs it in a network namespace that has only loopback.
"""

import json
import sys
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from examples.plain_ray import PlainRay
from tests.cluster.live import Cluster
from tests.support import eventually

PORT, MAX_WORKERS, CPUS = 6379, 2, 2
STEPS = ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
CONFIG = {
    "cluster_name": "fake",
    "max_workers": MAX_WORKERS,
    "idle_timeout_minutes": 0.1,
    "provider": {
        # The type `fake_multinode` reads a file of defaults, which Ray's wheel leaves out.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{PORT}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        # It declares no memory, as most clouds' node types do not.
        "worker": {"resources": {"CPU": CPUS}, "node_config": {}, "max_workers": MAX_WORKERS},
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{step}_commands": [] for step in STEPS},
}
SETTINGS = {
    "RAY_enable_autoscaler_v2": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_FAKE_CLUSTER": "1",
    "RAY_NODE_TYPE_NAME": "ray.head.default",
    "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
    "RAY_enable_worker_prestart": "0",
}


def main(folder):
    (config := folder / "autoscaler.json").write_text(json.dumps(CONFIG))
    with PlainRay(**SETTINGS) as ray, Cluster(folder) as cluster:
        ray.add("head", 0, autoscaling_config=str(config), gcs_server_port=PORT)
        cluster.env |= ray.env
        joined = f"ray: {{address: '{ray.address}'}}\nqueues: queues.yaml\napi: {{port: 0}}"
        (folder / "ray-config.yaml").write_text(joined)
        cluster.up()
        print("nodes at first:", len(cluster.get("/nodes")))

        cluster.submit("true", cpu=64)  # it fits no node type, and waits throughout
        job, _ = cluster.hold("backlog", count=3 * MAX_WORKERS * CPUS)
        eventually(lambda: len(cluster.words("backlog")) >= MAX_WORKERS * CPUS)
        print("nodes under the backlog:", len(cluster.get("/nodes")))

        cluster.finish("backlog", job)
        eventually(lambda: cluster.get("/nodes") == [])
        print("tasks run:", len(cluster.words("backlog")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
