"""Makes `ray.init` join the cluster that granted the job, and confine the job's workers too."""

import inspect
import os
import pkgutil
import sys
import types
import zlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import ray

from .. import private
from . import grant, horizon, routing, slices

# What a program says of a cluster that it expects to start itself.
FOR_A_NEW_CLUSTER = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory"),
    *("_system_config", "_enable_object_reconstruction", "_node_name", "_temp_dir"),
)
NOT_FOR_WORKERS = ("CUDA_VISIBLE_DEVICES", "RAYKORN_OWNER", "PWD", "OLDPWD", "SHLVL", "_")


def install() -> None:
    routing.install()
    init = ray.init

    @wraps(init)
    def confined_init(address: str | None = None, **options: Any) -> Any:
        terms = grant.terms()
        if ignored := [name for name in FOR_A_NEW_CLUSTER if options.pop(name, None) is not None]:
            print(f"raykorn: ray.init ignores {', '.join(ignored)} in a job", file=sys.stderr)
        config = options.get("job_config")
        env = dict(options.get("runtime_env") or (config.runtime_env if config else {}))
        env["env_vars"] = _own_variables() | (env.get("env_vars") or {})
        if terms["ships_cwd"]:
            env.setdefault("working_dir", os.getcwd())
            os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"  # it has been filtered already
        cwd = "" if env.get("working_dir") else os.getcwd()
        env["worker_process_setup_hook"] = _worker_hook(env.get("worker_process_setup_hook"), cwd)
        options |= {"runtime_env": env, **private.WITHOUT_ENV_HOOK}
        return init(terms["address"], **options)

    vars(ray)["init"] = confined_init


def _own_variables() -> dict[str, str]:
    """Those that the job or the program has set, as a Ray of its own would inherit them."""
    usual = grant.terms()["usual"]
    own = {
        name: value
        for name, value in os.environ.items()
        if usual.get(name) != zlib.crc32(os.fsencode(value)) and name not in NOT_FOR_WORKERS
    }
    ours = str(Path(private.__file__).parents[1])
    path = [folder for folder in own.pop("PYTHONPATH", "").split(":") if folder not in ("", ours)]
    own |= {"PYTHONPATH": ":".join(map(os.path.abspath, path))} if path else {}
    return own | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}  # a task with no GPU sees none


def _worker_hook(own: Callable[[], None] | str | None, cwd: str) -> Callable[[], None]:
    """It carries our modules' source, as a worker's node need not have them."""
    modules = (private, grant, horizon, slices, routing)
    packages = [module.__name__.rpartition(".")[0] for module in (private, grant)]
    sources = dict.fromkeys(packages, "") | {m.__name__: inspect.getsource(m) for m in modules}
    last = routing.__name__

    def confine_worker() -> None:
        for name, source in sources.items():
            module = sys.modules[name] = types.ModuleType(name)
            module.__package__ = name.rpartition(".")[0]
            exec(compile(source, f"<{name}>", "exec"), vars(module))
        sys.modules[last].install()
        if os.access(cwd, os.X_OK):
            os.chdir(cwd)
        if own:
            (pkgutil.resolve_name(own) if isinstance(own, str) else own)()

    return confine_worker
