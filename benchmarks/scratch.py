"""A cluster of a benchmark's own, driven by the real command."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raykorn.cluster import Client


class Raykorn:
    def __init__(self, folder: Path, more_env: dict[str, str]) -> None:
        self.folder = folder
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("RAYKORN_")}
        self._env |= {"RAYKORN_STATE_DIR": str(folder / "state"), **more_env}

    def __call__(self, command: str, *arguments: object):
        """Returns the command's JSON."""
        program = Path(sys.executable).with_name("raykorn")
        words = [program, *command.split(), "--json", *map(str, arguments)]
        done = subprocess.run(words, env=self._env, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"raykorn {command}: {done.stdout}{done.stderr}")
        return json.loads(done.stdout)

    def up(self) -> dict:
        return self("up", "--config", "ray-config.yaml")

    def actor(self, name: str) -> dict:
        return next(actor for actor in self("status")["actors"] if actor["name"] == name)

    def client(self) -> Client:
        return Client(self("status")["api_url"], (self.folder / "state" / "token").read_text())


@contextmanager
def scratch_cluster(config: str, more_env: dict[str, str] | None = None) -> Iterator[Raykorn]:
    """A cluster in a temporary folder, which is not up yet."""
    with tempfile.TemporaryDirectory(prefix="raykorn-bench-") as folder:
        Path(folder, "ray-config.yaml").write_text(f"{config}\napi: {{port: 0}}\n")
        raykorn = Raykorn(Path(folder), more_env or {})
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that `down` runs
        try:
            yield raykorn
        finally:
            raykorn("down")


def simulated(nodes: int, cpus: int, *more: str) -> str:
    """The configuration of a simulated cluster of like nodes, and any more that are given."""
    alike = (f"{{name: n{n}, resources: {{cpu: {cpus}, memory: 64Gi}}}}" for n in range(nodes))
    return f"backend: simulated\nray: {{nodes: [{', '.join([*alike, *more])}]}}"
