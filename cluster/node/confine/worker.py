"""Sets up each of a program's workers, before it runs anything."""

import importlib
import os
import pkgutil
from collections.abc import Callable

from . import fence, interpreter, leases, private, routing, variables, working_dir


def set_up(
    originals: tuple[dict[bytes, bytes], dict[bytes, bytes]],
    site_packages: list[str],
    cwd: str,
    user_hook: Callable[[], None] | str | None,
) -> None:
    """The arguments describe the program. `originals` are a `variables.Originals`."""
    variables.restore(variables.Originals(*originals))
    interpreter.add_other_packages(site_packages)
    if private.is_runtime_resource(os.getcwd(), "working_dir_files"):
        working_dir.restore()
    elif os.access(cwd, os.X_OK):
        os.chdir(cwd)
    importlib.invalidate_caches()  # the folders on the path may have new files
    routing.install()
    leases.install_in_worker()
    fence.install_in_worker()
    private.keep_serve_checkpoints_in_memory()
    if user_hook:
        hook = pkgutil.resolve_name(user_hook) if isinstance(user_hook, str) else user_hook
        hook()
