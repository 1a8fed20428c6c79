"""Makes the workers run the program's Python."""

import os
import shlex
import site
import sys

import ray

from . import private
from .private import Options, Submission

OWN_ENVIRONMENTS = ("pip", "uv", "conda")  # fields of a runtime environment that bring a Python
CONTAINERS = ("container", "image_uri")
MARK = ": raykorn;"  # a shell command that does nothing, by which we know our own `py_executable`

# Prints the interpreter of this node's workers, as `private.node_python` finds it.
_NODE_PYTHON = (
    "while IFS= read -rd '' word; do"
    f' rest=${{word#{private.WORKER_COMMAND_FLAG}}}; [ "$rest" = "$word" ] && continue;'
    ' if [[ $rest = \\"* ]]; then rest=${rest#?}; echo "${rest%%\\"*}";'
    ' else echo "${rest%% *}"; fi;'
    " done </proc/$RAY_RAYLET_PID/cmdline"
)


def fields_for(env: Options) -> Options:
    """What to add to the program's runtime environment.

    Ray would start workers for ever on a node that lacks the interpreter. It gives `py_executable`
    to bash, so ours chooses the node's own Python wherever the program's, or its Ray, is missing.
    """
    if any(env.get(field) for field in (*OWN_ENVIRONMENTS, *CONTAINERS, "py_executable")):
        return {}
    if os.path.dirname(sys.executable) == os.path.dirname(private.node_python()):
        return {}
    python = shlex.quote(sys.executable)
    version_file = shlex.quote(os.path.join(os.path.dirname(ray.__file__), "_version.py"))
    is_here = (
        f"[ -x {python} ] && [ -r {version_file} ]"
        f" && [[ $(<{version_file}) = *{shlex.quote(ray.__version__)}* ]]"
    )
    return {
        "py_executable": f'"$({MARK} if {is_here}; then echo {python}; else {_NODE_PYTHON}; fi)"'
    }


def options_for(submission: Submission) -> Options:
    """Ray prefers an inherited `py_executable` to the environment that a task asks for."""
    env = submission.options.get("runtime_env") or {}
    if not any(env.get(field) for field in OWN_ENVIRONMENTS):
        return {}
    inherited = env.get("py_executable") or ray.get_runtime_context().runtime_env.get(
        "py_executable", ""
    )
    if MARK not in inherited:
        return {}
    # Ray activates that environment, which puts its interpreter first on PATH.
    return private.with_runtime_env(submission, {**env, "py_executable": "python"})


def site_packages() -> list[str]:
    """The folders of the program's packages."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in known]


def add_other_packages(programs: list[str]) -> None:
    """Let a worker import, as a last resort, what the program's or the node's Python has.

    Ray builds a `pip` or `uv` environment from the node's Python, so it lacks the program's
    packages. And a program may count on packages that only its nodes have.
    """
    folders = []
    if private.is_runtime_resource(sys.prefix, "pip", "uv"):
        folders = programs
    elif set(programs) <= set(sys.path):
        folders = [private.node_site_packages()]
    for folder in folders:
        if folder not in sys.path and os.path.isdir(folder):
            site.addsitedir(folder)
