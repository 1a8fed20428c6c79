"""Python imports this at start-up, because the runner puts it on a Ray program's PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class ConfineOnRayImport:
    """Waits for the program to import Ray, since it may first set variables that Ray reads."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "ray" or (spec := importlib.machinery.PathFinder.find_spec(name)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_confine(module: ModuleType) -> None:
            execute(module)
            importlib.import_module("raykorn_node.confine.driver").install()

        loader.exec_module = execute_and_confine
        return spec


def run_shadowed_sitecustomize() -> None:
    """Python imports only the first `sitecustomize` on its path, so run the one that we hide."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "RAYKORN_RAY_GRANT" in os.environ:
    sys.meta_path.insert(0, ConfineOnRayImport())
run_shadowed_sitecustomize()
