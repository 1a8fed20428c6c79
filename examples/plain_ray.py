"""Stands in for a team's own Ray cluster, on loopback. `join.py` and `native_task.py` use it.

Its nodes run a Python that cannot import Raykorn, and each has its own home and temporary folder.
"""

import json
import os
import secrets
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

# `ray start` cannot bind only to loopback, so nodes are started by the launcher's own function.
# It is loaded by its path, because the nodes' Python cannot import Raykorn.
START = """import json, runpy, sys
runpy.run_path(sys.argv[1])["start_node"](json.loads(sys.argv[2]), print)"""


class PlainRay:
    def __init__(self, **settings: str) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="plain-ray-", dir="/tmp")
        self.folder = Path(self._temporary.name)
        self.address = ""
        (self.folder / "token").write_text(secrets.token_hex(16))
        self.env = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": f"{self.folder}/token",
            "RAY_TMPDIR": str(self.folder),
            "SPT_NOENV": "1",  # so that its workers' titles leave their environment readable
            **settings,
        }
        venv.create(self.folder / "venv", symlinks=True)
        self.python = self.folder / "venv" / "bin" / "python"
        (packages,) = self.folder.glob("venv/lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "raykorn" not in entry.name and "cloudpickle" not in entry.name:
                (packages / entry.name).symlink_to(entry)

    def __enter__(self) -> "PlainRay":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill("")
        self._temporary.cleanup()

    def add(self, name: str, cpus: int, **options: object) -> None:
        """Start a node. The first one is the head."""
        (home := self.folder / name).mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        as_head = {"no_monitor": "autoscaling_config" not in options}
        options |= {"gcs_address": self.address} if self.address else as_head
        options = {"node_name": name, "num_cpus": cpus, "node_ip_address": "127.0.0.1"} | options
        options |= {"object_store_memory": 100 * 2**20, "include_log_monitor": False}
        for port in ("node_manager", "min_worker", "max_worker", "dashboard_agent_listen"):
            options[f"{port}_port"] = 0
        env = self.env | {"HOME": str(home), "TMPDIR": str(home), "PLAIN_RAY": f"{home}/"}
        env["PATH"] = f"{self.python.parent}:{os.defpath}"
        launcher = find_spec("raykorn.cluster.node.private").origin
        with (home / "output").open("w") as output:
            command = [self.python, "-c", START, launcher, json.dumps(options)]
            subprocess.run(command, env=env, cwd=home, stdout=output, check=True)
        self.address = self.address or (home / "output").read_text().split()[0]

    def processes(self, node: str = "") -> list[psutil.Process]:
        mark, found = f"{self.folder / node}/", psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("PLAIN_RAY", "").startswith(mark)]

    def kill(self, node: str) -> None:
        while processes := self.processes(node):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()

    def raykorn(self, *arguments: object) -> str:
        """Run a command of a scheduler that joins this cluster."""
        config = f"ray: {{address: '{self.address}'}}\napi: {{port: 0}}\n"
        (self.folder / "ray-config.yaml").write_text(config)
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY")}
        env |= self.env | {"RAYKORN_STATE_DIR": f"{self.folder}/state"}
        command = [Path(sys.executable).with_name("raykorn"), *map(str, arguments)]
        return subprocess.check_output(command, env=env, cwd=self.folder, text=True).strip()
