"""The first process of a job from Ray's Jobs API. It runs the entrypoint in its `runtime_env`.

Its arguments are a `wire.RayJob` as JSON, the node's folder of uploads, and the command. It runs
as a Ray program, so its own `ray.init` is confined too.

Ray builds what `pip`, `uv` and `py_modules` ask for, but only for a worker. So with those, this
starts an actor that has them, takes over its paths, and keeps it while the entrypoint runs.
Otherwise Ray is not imported, and this process becomes the entrypoint.
"""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

BUILT_BY_RAY = ("pip", "uv", "py_modules")
PASSED_ON = ("env_vars", "config", "pip", "uv")  # to Ray, as they were submitted
PYTHON_WRAPPER = """#!/bin/sh
here=${0%/*}
code=${here%/ray_job/bin}
case ":$PYTHONPATH:" in
  *":$code:"*) ;;
  *) export PYTHONPATH="$code${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
python=$(PATH=${PATH##*"$here":}; command -v "${0##*/}") && exec "$python" "$@"
echo "${0##*/}: not found" >&2
exit 127
"""


def main(job: wire.RayJob, uploads: Path, command: list[str]) -> int:
    os.dup2(1, 2)  # a Ray job has one log
    requested = job["runtime_env"]
    confinement = os.environ["PYTHONPATH"].partition(":")[0]
    runtime_env = {name: value for name, value in requested.items() if name in PASSED_ON}
    env = _with_variables(_with_rays_python(dict(os.environ)), requested.get("env_vars", {}))
    if not any(map(requested.get, BUILT_BY_RAY)):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, _for_entrypoint(env, job, runtime_env, confinement))

    import ray

    try:
        with tempfile.TemporaryDirectory() as folder:
            modules = _unpack(job["py_modules"], uploads, Path(folder))
            # With an empty list, Ray would refuse the program's own `py_modules` as a conflict.
            with_modules = runtime_env | ({"py_modules": modules} if modules else {})
            ray.init(runtime_env=with_modules, logging_level=logging.ERROR, log_to_driver=False)
        if modules:
            runtime_env["py_modules"] = ray.get_runtime_context().runtime_env["py_modules"]
        holder = _start_actor_here()
        has_virtualenv = "pip" in runtime_env or "uv" in runtime_env
        names = ["PYTHONPATH", *(["PATH", "VIRTUAL_ENV"] if has_virtualenv else [])]
        env |= ray.get(holder.variables.remote(names))
    except (ray.exceptions.RayError, OSError, ValueError) as error:
        print(f"raykorn: cannot set up the runtime_env: {error}")
        return 1
    signal.signal(signal.SIGTERM, lambda *_: None)  # the entrypoint gets it too, and has its grace
    status = subprocess.call(command, env=_for_entrypoint(env, job, runtime_env, confinement))
    return status if status >= 0 else 128 - status


def _with_rays_python(env: dict[str, str]) -> dict[str, str]:
    """An entrypoint's `python` must have Ray, even if the node was started from no virtualenv."""
    own, path = os.path.dirname(sys.executable), env.get("PATH", os.defpath)
    is_first = shutil.which("python", path=path) == f"{own}/python"
    return env if is_first else env | {"PATH": f"{own}:{path}"}


def _with_variables(env: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    """As in Ray, `$NAME` and `${NAME}` stand for the node's values. An unset `${NAME}` is empty."""

    def value_of(reference: re.Match[str]) -> str:
        is_dropped = re.fullmatch("[A-Z0-9_]+", reference["braced"] or "")
        return env.get(reference["braced"] or reference["bare"], "" if is_dropped else reference[0])

    for name, value in variables.items():
        env[name] = re.sub(r"\$(?:(?P<bare>\w+)|\{(?P<braced>[^}]+)\})", value_of, value)
    return env


def _for_entrypoint(
    env: dict[str, str], job: wire.RayJob, runtime_env: dict[str, Any], confinement: str
) -> dict[str, str]:
    """Add what tells the entrypoint's `ray.init` of the job, and keep confinement first."""
    working_dir = [os.getcwd()] if job["runtime_env"].get("working_dir") else []
    path = [confinement, *working_dir, *env.get("PYTHONPATH", "").split(":")]
    metadata = dict.fromkeys(("job_submission_id", "job_name"), job["submission_id"])
    config = {"runtime_env": runtime_env, "metadata": metadata | job["metadata"]}
    return env | {
        "PATH": f"{_python_wrappers(confinement)}:{env['PATH']}",
        "PYTHONPATH": ":".join(dict.fromkeys(filter(None, path))),
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config),
    }


def _python_wrappers(confinement: str) -> Path:
    """A folder whose `python` and `python3` run the next on PATH, with confinement put back.

    Entrypoints often begin with `PYTHONPATH=.`, which would take it away.
    """
    folder = Path(confinement, "ray_job", "bin")
    folder.mkdir(exist_ok=True)
    for name in ("python", "python3"):
        if not (folder / name).exists():
            (draft := folder / f".{os.getpid()}").write_text(PYTHON_WRAPPER)
            draft.chmod(0o755)
            draft.replace(folder / name)
    return folder


def _unpack(packages: dict[str, str], uploads: Path, folder: Path) -> list[str]:
    """Each package as the user gave it to Ray's client: a wheel, or a module's folder or file."""
    modules = []
    for name, digest in packages.items():
        if name.endswith(".whl"):
            modules.append(str(shutil.copyfile(uploads / digest, folder / name)))
        else:
            shutil.unpack_archive(uploads / digest, folder / name, "zip")
            modules += map(str, sorted((folder / name).iterdir()))
    return modules


def _start_actor_here() -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class RuntimeEnvHolder:
        def variables(self, names: list[str]) -> dict[str, str]:
            return {name: os.environ[name] for name in names if name in os.environ}

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(RuntimeEnvHolder).options(num_cpus=0, scheduling_strategy=here).remote()


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
