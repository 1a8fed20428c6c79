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
from . import cluster_view, grant, nested_groups, routing

# Options of `ray.init` that apply only when it starts a cluster of its own.
NEW_CLUSTER_OPTIONS = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory"),
    *("_system_config", "_enable_object_reconstruction", "_node_name", "_temp_dir"),
)
DRIVER_ONLY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "RAYKORN_OWNER", "PWD", "OLDPWD", "SHLVL", "_")


def install() -> None:
    routing.install()
    init = ray.init

    @wraps(init)
    def confined_init(address: str | None = None, **options: Any) -> Any:
        settings = grant.settings()
        ignored = [name for name in NEW_CLUSTER_OPTIONS if options.pop(name, None) is not None]
        if ignored:
            print(f"raykorn: ray.init ignores {', '.join(ignored)} in a job", file=sys.stderr)
        config = options.get("job_config")
        env = dict(options.get("runtime_env") or (config.runtime_env if config else {}))
        env["env_vars"] = _variables_for_workers() | (env.get("env_vars") or {})
        if settings["ships_cwd"]:
            env.setdefault("working_dir", os.getcwd())
            os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"  # the client has applied it
        cwd = "" if env.get("working_dir") else os.getcwd()
        env["worker_process_setup_hook"] = _worker_hook(env.get("worker_process_setup_hook"), cwd)
        options |= {"runtime_env": env, **private.WITHOUT_ENV_HOOK}
        return init(settings["address"], **options)

    vars(ray)["init"] = confined_init


def _variables_for_workers() -> dict[str, str]:
    """Those that the job or the program has set. On a Ray of its own, workers inherit them."""
    node_checksums = grant.settings()["usual"]
    own = {
        name: value
        for name, value in os.environ.items()
        if node_checksums.get(name) != zlib.crc32(os.fsencode(value))
        and name not in DRIVER_ONLY_VARIABLES
    }
    shipped_code = str(Path(private.__file__).parents[1])
    path = [
        entry for entry in own.pop("PYTHONPATH", "").split(":") if entry not in ("", shipped_code)
    ]
    if path:
        own["PYTHONPATH"] = ":".join(map(os.path.abspath, path))
    return own | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}  # a task with no GPU sees none


def _worker_hook(user_hook: Callable[[], None] | str | None, cwd: str) -> Callable[[], None]:
    """A hook that confines a worker, and then runs the program's own hook.

    It carries our modules' source, because a worker's node need not have them.
    """
    modules = (private, grant, cluster_view, nested_groups, routing)  # each after its imports
    packages = [module.__name__.rpartition(".")[0] for module in (private, grant)]
    sources = dict.fromkeys(packages, "") | {m.__name__: inspect.getsource(m) for m in modules}
    routing_name = routing.__name__

    def confine_worker() -> None:
        for name, source in sources.items():
            module = sys.modules[name] = types.ModuleType(name)
            module.__package__ = name.rpartition(".")[0]
            exec(compile(source, f"<{name}>", "exec"), vars(module))
        sys.modules[routing_name].install()
        if os.access(cwd, os.X_OK):
            os.chdir(cwd)
        if user_hook:
            hook = pkgutil.resolve_name(user_hook) if isinstance(user_hook, str) else user_hook
            hook()

    return confine_worker
