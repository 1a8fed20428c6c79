"""The code that a node needs, for nodes that have only Python and Ray."""

from functools import cache
from pathlib import Path

import cloudpickle

from raykorn.cluster.node import private

PACKAGE = "raykorn_node"


@cache
def node_code() -> dict[str, bytes]:
    """Each file's contents, by its path below the folder that the agent writes it to."""
    here = Path(__file__).parent
    modules = [here / "__init__.py", here / "private.py", here / "heartbeat.py"]
    modules += [*here.glob("runner/*.py"), *here.glob("confine/*.py")]
    files = {f"{PACKAGE}/{path.relative_to(here)}": path for path in modules}
    # Python imports this by itself when the folder is on a Ray program's PYTHONPATH.
    files["sitecustomize.py"] = files.pop(f"{PACKAGE}/confine/sitecustomize.py")
    files["ray_job/entrypoint.py"] = here / "ray_job.py"
    files["nvml/reader.py"] = here / "nvml_reader.py"
    files["nvml/pynvml.py"] = private.nvml_binding()
    # A Python call gets the scheduler's cloudpickle, from a folder that no other task sees.
    files["call/call.py"] = here / "call.py"
    for path in Path(cloudpickle.__file__).parent.glob("*.py"):
        files[f"call/cloudpickle/{path.name}"] = path
    return {name: path.read_bytes() for name, path in sorted(files.items())}
