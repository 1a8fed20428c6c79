"""Makes `ray.init` join the cluster that granted the job, and confine the job's workers too."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import ray

from . import grant, interpreter, private, routing, variables, working_dir
from .private import Options

# Options of `ray.init` that apply only when it starts a cluster of its own.
NEW_CLUSTER_OPTIONS = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory"),
    *("_system_config", "_enable_object_reconstruction", "_node_name", "_temp_dir"),
)

_during_init = ExitStack()  # removes the files that Ray needs only until `ray.init` returns


def install() -> None:
    routing.install()
    private.adjust_runtime_env(_confined_env, skip_hook=_hook_is_the_runners)
    init = ray.init

    @wraps(init)
    def confined_init(address: str | None = None, **options: Any) -> Any:
        ignored = [name for name in NEW_CLUSTER_OPTIONS if options.pop(name, None) is not None]
        if ignored:
            print(f"raykorn: ray.init ignores {', '.join(ignored)} in a job", file=sys.stderr)
        if (config := options.get("job_config")) and not options.get("runtime_env"):
            options["runtime_env"] = config.runtime_env
        with _during_init:
            return init(grant.settings()["address"], **options)

    vars(ray)["init"] = confined_init


def _hook_is_the_runners() -> bool:
    """The runner's hook only makes an unconfined `ray.init` fail. The program may set its own."""
    return os.environ.get("RAY_RUNTIME_ENV_HOOK", "").startswith("Raykorn ")


def _confined_env(env: Options) -> Options:
    """The program's runtime environment, with what its workers need of ours."""
    cwd, copied_folder = os.getcwd(), None
    if grant.settings()["ships_cwd"] and os.path.realpath(env.get("working_dir") or cwd) == cwd:
        archive = os.path.join(_during_init.enter_context(tempfile.TemporaryDirectory()), "cwd.zip")
        working_dir.pack(cwd, env.get("excludes") or [], archive)
        env["working_dir"], copied_folder = archive, cwd
    inherited, originals = variables.for_workers(copied_folder)
    env["env_vars"] = inherited | (env.get("env_vars") or {})
    # The Jobs API names a hook in both places.
    user_hook = env["env_vars"].pop(private.SETUP_HOOK_VARIABLE, None)
    env["worker_process_setup_hook"] = _worker_hook(
        tuple(originals),
        interpreter.site_packages(),
        "" if env.get("working_dir") else cwd,
        env.get("worker_process_setup_hook") or user_hook,
    )
    # Ray would build the environment on every node of the cluster, not only on the grant's.
    env["config"] = {"eager_install": False} | dict(env.get("config") or {})
    return env | interpreter.fields_for(env)


def _worker_hook(*arguments: object) -> Callable[[], None]:
    """A hook that calls `worker.set_up` with these arguments.

    It carries our modules' source, because a worker's node need not have them.
    """
    package = __name__.rpartition(".")[0]
    packages = (package.rpartition(".")[0], package)
    files = Path(__file__).parent.glob("*.py")
    sources = {f"{package}.{file.stem}": file.read_text("utf-8") for file in files}

    def confine_worker() -> None:
        class Importer:
            def find_spec(self, name: str, *_: object) -> Any:
                loader: Any = self
                if name in sources or name in packages:
                    return importlib.util.spec_from_loader(
                        name, loader, is_package=name in packages
                    )
                return None

            def create_module(self, spec: object) -> None:
                return None

            def exec_module(self, module: Any) -> None:
                name = module.__name__
                code = compile(sources.get(name, ""), f"<{name}>", "exec", dont_inherit=True)
                exec(code, vars(module))

        sys.meta_path.insert(0, Importer())
        importlib.import_module(f"{package}.worker").set_up(*arguments)

    return confine_worker
