"""Lets a test see a cluster as Ray sees it."""

import json
import os
import subprocess
import sys


class RayObserver:
    """A second driver on a cluster's Ray, which evaluates expressions for a test."""

    def __init__(self, cluster=None, address=None, env=None):
        if cluster:
            record = json.loads(cluster.state.ray.read_text())
            address = record["address"]
            env = {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": str(cluster.state.ray_token),
                "RAY_TMPDIR": record["temp"],
            }
        namespace = f"raykorn-{cluster.get('/status')['cluster']}" if cluster else "tests"
        script = f"""
import json, sys, ray
ray.init({address!r}, namespace={namespace!r}, log_to_driver=False)
for line in sys.stdin:
    print("=", json.dumps(eval(line)), flush=True)
"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(
            [sys.executable, "-c", script], cwd="/", env=os.environ | env, text=True, **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __call__(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return json.loads(next(line for line in self._process.stdout if line.startswith("= "))[2:])

    def groups(self):
        """The names of the placement groups that have not been removed."""
        table = self("[[g['name'], g['state']] for g in ray.util.placement_group_table().values()]")
        return [name for name, state in table if state != "REMOVED"]

    def actors(self):
        return self("ray.util.list_named_actors(all_namespaces=True)")
