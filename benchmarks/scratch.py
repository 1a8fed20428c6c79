"""A cluster of a benchmark's own, driven by the real command."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_cluster(config: str, more_env: dict[str, str] | None = None) -> Iterator[Callable]:
    """Yields `raykorn(*arguments)`, which returns the command's JSON. The cluster is not up yet."""
    with tempfile.TemporaryDirectory(prefix="raykorn-bench-") as folder:
        Path(folder, "ray-config.yaml").write_text(f"{config}\napi: {{port: 0}}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAYKORN_")}
        env |= {"RAYKORN_STATE_DIR": f"{folder}/state", **(more_env or {})}

        def raykorn(command: str, *arguments: object):
            words = [
                Path(sys.executable).with_name("raykorn"),
                command,
                "--json",
                *map(str, arguments),
            ]
            done = subprocess.run(words, env=env, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"raykorn {command}: {done.stdout}{done.stderr}")
            return json.loads(done.stdout)

        try:
            yield raykorn
        finally:
            raykorn("down")
