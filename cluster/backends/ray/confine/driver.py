"""Makes `ray.init` join the cluster that granted the job, and confine the job's workers too."""

import inspect
import os
import pkgutil
import sys
import types
from collections.abc import Callable
from functools import wraps
from typing import Any

import ray

from .. import private
from . import grant, horizon, routing, slices

# What a program says of a cluster that it expects to start itself.
FOR_A_NEW_CLUSTER = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory"),
    *("_system_config", "_enable_object_reconstruction", "_node_name", "_temp_dir"),
)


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
        passed = {name: os.environ[name] for name in (*terms["env"], grant.VARIABLE)}
        if "PYTHONPATH" in passed:  # without our own folder, which came first
            passed["PYTHONPATH"] = passed["PYTHONPATH"].partition(":")[2]
        passed["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "1"  # a task with no GPU sees none
        env["env_vars"] = passed | (env.get("env_vars") or {})
        env["worker_process_setup_hook"] = _worker_hook(env.get("worker_process_setup_hook"))
        if terms["ships_cwd"]:
            env.setdefault("working_dir", os.environ["PWD"])
        options["runtime_env"] = env
        return init(terms["address"], **options)

    vars(ray)["init"] = confined_init


def _worker_hook(own: Callable[[], None] | str | None) -> Callable[[], None]:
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
        if own:
            (pkgutil.resolve_name(own) if isinstance(own, str) else own)()

    return confine_worker
