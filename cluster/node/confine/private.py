"""Every use of Ray's internals inside a program. Each has a test that fails if Ray moves it."""

import importlib.machinery
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
import ray._common.signature
import ray._common.utils
import ray._private.state
import ray._private.utils
import ray._private.worker
from ray._private import accelerators, ray_constants
from ray.runtime_env import RuntimeEnv
from ray.util.placement_group import (
    PlacementGroup,
    _validate_resource_shape,
    check_placement_group_index,
)

Amounts = dict[str, float]
Options = dict[str, Any]  # keyword arguments for Ray
Devices = dict[str, list[Any]]  # by resource, such as GPU: the ids that Ray gives to programs

SETUP_HOOK_VARIABLE = ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
HIDDEN_ARGUMENT = "raykorn dependency"  # no function can have a parameter of this name
# The raylet's argument that begins with the node's Python, which is quoted if it has a space.
WORKER_COMMAND_FLAG = "--python_worker_command="
SERVE_STORE_MODULE = "ray.serve._private.storage.kv_store"

_worker: Any = ray._private.worker.global_worker


# Submitting tasks and actors


class Submission(NamedTuple):
    """A task or an actor that is about to be submitted."""

    is_actor: bool
    module: str  # the one that defines its function or class
    name: str  # that of its function or class
    arguments: list[Any]  # both the positional ones and the keywords' values
    options: Options
    # Submits it with these options. It waits for the object, if one is given, but never sees it.
    submit: Callable[[Options, "ray.ObjectRef[Any] | None"], Any]


def intercept_submissions(route: Callable[[Submission], Any]) -> None:
    """Give every task and actor to `route`, which submits it and returns the result."""

    def intercept(kind: Any, is_actor: bool) -> None:
        original = kind._remote

        def remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
            def submit(options: Options, dependency: Any) -> Any:
                if dependency is None:
                    return original(self, args, kwargs, **options)
                return original(
                    self, args, {**(kwargs or {}), HIDDEN_ARGUMENT: dependency}, **options
                )

            code = self.__ray_metadata__.modified_class if is_actor else self._function
            module, name = getattr(code, "__module__", None) or "", getattr(code, "__name__", "")
            arguments = [*(args or ()), *(kwargs or {}).values()]
            return route(Submission(is_actor, module, name, arguments, options, submit))

        kind._remote = remote

    intercept(ray.remote_function.RemoteFunction, is_actor=False)
    intercept(ray.actor.ActorClass, is_actor=True)
    _hide_argument()


def _hide_argument() -> None:
    """Keep HIDDEN_ARGUMENT from the check of a call's signature, and from the function."""
    signature: Any = ray._common.signature
    flatten, recover = signature.flatten_args, signature.recover_args

    def flatten_args(parameters: Any, args: Any, kwargs: Any) -> Any:
        if HIDDEN_ARGUMENT not in kwargs:
            return flatten(parameters, args, kwargs)
        others = {name: value for name, value in kwargs.items() if name != HIDDEN_ARGUMENT}
        return [*flatten(parameters, args, others), HIDDEN_ARGUMENT, kwargs[HIDDEN_ARGUMENT]]

    def recover_args(flattened: Any) -> Any:
        args, kwargs = recover(flattened)
        kwargs.pop(HIDDEN_ARGUMENT, None)
        return args, kwargs

    signature.flatten_args, signature.recover_args = flatten_args, recover_args


def requested_resources(options: Options) -> Amounts:
    """What the options name, without Ray's defaults."""
    resources: Amounts = ray._common.utils.resources_from_ray_options(options)
    return resources


def check_request(group: PlacementGroup, index: int, needs: Amounts, name: str) -> None:
    """Raise Ray's own error for a bad bundle index, or for a request that is too large."""
    check_placement_group_index(group, index)
    if index >= 0:
        group = PlacementGroup(group.id, [group.bundle_specs[index]])
    _validate_resource_shape(group, needs, {}, name)


def with_runtime_env(submission: Submission, env: Options) -> Options:
    """The options that replace its runtime environment. A task has a serialized copy too."""
    parsed = RuntimeEnv(**env)
    if submission.is_actor:
        return {"runtime_env": parsed}
    serialized = ray._private.utils.get_runtime_env_info(parsed, serialize=True)
    return {"runtime_env": parsed, "serialized_runtime_env_info": serialized}


# Following an actor without keeping it alive


def export_actor(handle: Any) -> bytes:
    """Unlike a pickled handle, this does not count as a reference to the actor."""
    state: bytes = handle._serialization_helper()[0]
    return state


def kill_exported_actor(state: bytes) -> None:
    handles: Any = ray.actor.ActorHandle
    ray.kill(handles._deserialization_helper(state, True))


def id_of_actor(handle: Any) -> str:
    return str(handle._actor_id.hex())


def is_dead(actor_id: str) -> bool:
    """Whether the actor has ended, and will not restart."""
    return bool(ray._private.state.actors(actor_id).get("State") == "DEAD")


# Inside a worker


def on_task_start(callback: Callable[[str, bool], None]) -> None:
    """Call back as each task or actor starts, before its devices are set and its code is loaded.

    The arguments are its id, and its `placement_group_capture_child_tasks`.
    """
    utils: Any = ray._private.utils
    set_devices = utils.set_visible_accelerator_ids

    def start() -> Any:
        id = _worker.current_task_id if _worker.actor_id.is_nil() else _worker.actor_id
        callback(id.hex(), _worker.should_capture_child_tasks_in_placement_group)
        return set_devices()

    utils.set_visible_accelerator_ids = start


def own_devices() -> Devices:
    """The accelerators that Ray gave the calling actor."""
    ids = _worker.get_accelerator_ids_for_accelerator_resource
    names = accelerators.get_all_accelerator_resource_names()
    found = {name: sorted(ids(name, f"^{name}_group_[0-9a-f]+$")) for name in names}
    return {name: devices for name, devices in found.items() if devices}


def override_devices(devices: Callable[[], Devices | None]) -> None:
    """Unless it returns None, `devices` decides `ray.get_gpu_ids` and the device variables."""
    assigned = _worker.get_accelerator_ids_for_accelerator_resource

    def ids(resource: str, *arguments: Any) -> Any:
        own = devices()
        return assigned(resource, *arguments) if own is None else list(own.get(resource, ()))

    _worker.get_accelerator_ids_for_accelerator_resource = ids


def while_blocked(
    is_wanted: Callable[[], bool], context: Callable[[], AbstractContextManager[None]]
) -> None:
    """If `is_wanted`, enter the context around each `ray.get` or `ray.wait` that has to wait."""
    get_objects = _worker.get_objects
    ray_wait: Any = ray.wait

    def get(refs: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_wanted() and ray_wait(list(set(refs)), num_returns=len(set(refs)), timeout=0)[1]:
            with context():
                return get_objects(refs, *arguments, **keywords)
        return get_objects(refs, *arguments, **keywords)

    def wait(ray_waitables: Any, **keywords: Any) -> Any:
        if is_wanted() and keywords.get("timeout") != 0:
            ready, _ = ray_wait(ray_waitables, **keywords | {"timeout": 0})
            if len(ready) < keywords.get("num_returns", 1):
                with context():
                    return ray_wait(ray_waitables, **keywords)
        return ray_wait(ray_waitables, **keywords)

    _worker.get_objects = get
    vars(ray)["wait"] = wait


def keep_serve_checkpoints_in_memory() -> None:
    """Keep them out of the cluster's key-value store, once this worker imports Serve.

    There they would outlive the job, and the next job's controller would deploy its applications.
    They serve only a controller that restarts, which a detached actor in a grant never does.
    """
    stored: dict[str, bytes] = {}

    class Finder:
        def find_spec(self, name: str, path: Any, *_: object) -> Any:
            if name != SERVE_STORE_MODULE:
                return None
            spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_replace(module: Any) -> None:
                execute(module)
                store = module.RayInternalKVStore
                store.put = lambda _, key, val: stored.update({key: val})
                store.get = lambda _, key: stored.get(key)
                store.delete = lambda _, key: int(stored.pop(key, None) is not None)

            spec.loader.exec_module = execute_and_replace
            return spec

    sys.meta_path.insert(0, Finder())


def is_runtime_resource(path: str, *kinds: str) -> bool:
    """Whether Ray made this folder for a runtime environment's field of one of these kinds."""
    return any(f"/runtime_resources/{kind}/" in path for kind in kinds)


def node_site_packages() -> str:
    """The folder that has the node's Ray, whose script a worker runs with any interpreter."""
    return str(Path(sys.argv[0]).parents[3])


# Inside `ray.init`


def adjust_runtime_env(adjust: Callable[[Options], Options], skip_hook: Callable[[], bool]) -> None:
    """Have `ray.init` pass its runtime environment through `adjust`.

    By then Ray has merged it with that of the Jobs API, and has applied its support for `uv run`
    and, unless `skip_hook`, RAY_RUNTIME_ENV_HOOK.
    """
    module: Any = ray._private.worker
    apply_hooks = module._maybe_modify_runtime_env

    def modify(env: Any, skip: bool) -> Options:
        if ray.is_initialized():  # this `ray.init` will be ignored or refused
            return dict(env or {})
        return adjust(dict(apply_hooks(env, skip or skip_hook()) or {}))

    module._maybe_modify_runtime_env = modify


def device_variables() -> set[str]:
    """The variables through which Ray gives a worker its accelerators."""
    names = set()
    for manager in accelerators.get_all_accelerator_managers():
        with suppress(ValueError, RuntimeError):  # AMD's refuses variables that disagree
            names.add(manager.get_visible_accelerator_ids_env_var())
    return set(filter(None, names))


def excluded_by(folder: str, patterns: list[str]) -> Callable[[Path], bool]:
    """Tests a path in the folder against a runtime environment's `excludes`."""
    from ray._private.runtime_env.packaging import _get_excludes

    return _get_excludes(Path(folder), patterns)


def node_python() -> str:
    """The interpreter of this node's workers. It is empty if the raylet does not show it."""
    try:
        command = Path(f"/proc/{os.environ['RAY_RAYLET_PID']}/cmdline").read_bytes()
    except (KeyError, OSError):
        return ""
    value = os.fsdecode(command).partition("\0" + WORKER_COMMAND_FLAG)[2]
    return value.split('"')[1] if value.startswith('"') else value.partition(" ")[0]
