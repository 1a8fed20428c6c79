"""A program's workers run its Python, or the one that its runtime environment asks for."""

import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.cluster.node.ray_programs import answer, program
from tests.support import need_module

pytestmark = pytest.mark.ray


def virtualenv(folder):
    """Make one that has our Ray and a module `only_here`, and return its interpreter."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_here.py").touch()
    return folder / "bin" / "python"


def wheel(folder, name):
    """Build a package of one module."""
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    with zipfile.ZipFile(path, "w") as files:
        files.writestr(f"{name}.py", "")
        files.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        files.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr(f"{info}/RECORD", "")
    return path


def test_workers_run_the_programs_python_or_the_nodes_where_that_is_missing(running):
    text = """
        import sys
        def python():
            import only_here
            return [sys.executable, os.getcwd()]
        found = ray.get([task.remote(python), Actor.remote().run.remote(python)])
        os.unlink(sys.executable)
        new_worker = task.options(runtime_env={"env_vars": {"NEW": "1"}})
        print("=", json.dumps([*found, ray.get(new_worker.remote(lambda: sys.prefix))]))
    """
    folder = running.folder / "it's my $HOME"
    python = virtualenv(folder)
    found = answer(running.in_folder(folder), *program(running, text, python))
    assert found == [*[[str(python), str(folder)]] * 2, sys.prefix]


@pytest.mark.long
def test_workers_have_the_packages_of_uv_run(running, tmp_path):
    need_module("uv")
    text = """
        def packages():
            import extra, only_here
            return where()
        print("=", json.dumps(ray.get(task.remote(packages))))
    """
    *_, python, path = program(running, text, virtualenv(running.folder / "venv"))
    uv = [Path(sys.executable).with_name("uv"), "run", "--offline", "--no-index", "--no-project"]
    uv += ["--cache-dir", running.folder / "cache", "--python", python]
    uv += ["--with", wheel(tmp_path, "extra").name, path]
    assert answer(running, "--ray", "--working-dir", tmp_path, "--", *uv).startswith("raykorn-")


@pytest.mark.long
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("level", ["init", "task"])
def test_a_runtime_env_adds_packages_to_those_of_the_program(running, tmp_path, installer, level):
    need_module("virtualenv")
    need_module("uv")
    text = f"""
        def packages():
            import extra, only_here
            return where()
        wheel = "${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{wheel(tmp_path, "extra").name}"
        options = "{"pip" if installer == "pip" else "uv_pip"}_install_options"
        env = {{{installer!r}: {{"packages": [wheel], options: ["--no-index", "--no-cache-dir"]}}}}
        ray.init(runtime_env=env if {level == "init"} else None)
        own = {{"runtime_env": env}} if {level == "task"} else {{}}
        nested = lambda: ray.get(task.remote(packages))
        actor = Actor.options(**own).remote()
        found = ray.get([actor.run.remote(packages), task.options(**own).remote(nested)])
        print("=", json.dumps(found))
    """
    command = program(running, text, virtualenv(running.folder / "venv"))
    found = answer(running, "--working-dir", tmp_path, *command)
    assert [name[:8] for name in found] == ["raykorn-"] * 2
