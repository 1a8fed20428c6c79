"""A program's workers have its variables and its files, as they were given."""

import json

import pytest

from tests.cluster.node.ray_programs import answer, program

pytestmark = pytest.mark.ray


def test_workers_have_the_programs_variables_and_an_exact_copy_of_its_folder(running, tmp_path):
    text = r"""
        import stat, sys
        given = {
            b"BRACES": b"${HOME} ${UNSET} $HOME $$ ~ `id` $(id)", b"QUOTES": b"'a' \"b\" \\ %s",
            b"LINES": b"a\nb\n", b"EMPTY": b"", b"BYTES": b"\xff\xfe caf\xc3\xa9", b"PS1": b"\\w> ",
            b"BASH_FUNC_cd%%": b"() { exit  1; }", b"a.b-c\xff": b"$x", b"SHELLOPTS": b"noexec",
            b"LARGE": b"x" * 100_000, b"LARGER": b"y" * 120_000, b"PATH": b"/no/$where",
        }
        os.environb.update(given)
        os.environ.update(HIP_VISIBLE_DEVICES="7", ROCR_VISIBLE_DEVICES="7", OVERRIDDEN="$a")
        os.environ["PYTHONPATH"] += ":my $lib"

        os.makedirs("empty/inner")
        for name in ("my $lib/helper.py", ".git/HEAD", "venv/x", "__pycache__/x", "back\\slash",
                     "c:d", "caf\xe9", os.fsdecode(b"\xff"), "new\nline", "ignored"):
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            print("name =", ascii(name), file=open(name, "w"), flush=True)
            os.utime(name, ns=(0, 1_234_567_890_123_456_789))
        os.symlink("ignored", "link")
        os.chmod("ignored", 0o400), os.chmod("c:d", 0o751), os.chmod("empty", 0o710)
        def files():
            found = {}
            for folder, folders, names in os.walk("."):
                for path in [folder, *(os.path.join(folder, name) for name in names)]:
                    status = os.lstat(path)
                    contents = os.path.isfile(path) and open(path).read()
                    found[path] = [status.st_mode, status.st_mtime_ns, contents]
            return found

        open("data.made", "w").close()
        ray.init(runtime_env={"env_vars": {"OVERRIDDEN": "mine", "REFERS": "${RAY_ADDRESS}"}})
        def look():
            copy = files()
            import helper
            return copy, dict(os.environb), os.getcwd()
        own = {"env_vars": {"QUOTES": "the task's", "USES": "<${BRACES}>"}}
        copy, env, cwd = ray.get(task.remote(look))
        tasks = ray.get(task.options(runtime_env=own).remote(lambda: dict(os.environb)))
        mine = files()
        del mine["./data.made"]
        assert cwd != os.getcwd() and copy == mine, (copy, mine)
        assert [name for name in given if env.get(name) != given[name]] == []
        assert (tasks[b"QUOTES"], tasks[b"USES"]) == (b"the task's", b"<%s>" % given[b"BRACES"])
        assert b"7" not in (env.get(b"HIP_VISIBLE_DEVICES"), env.get(b"ROCR_VISIBLE_DEVICES"))
        print("=", json.dumps([env[b"OVERRIDDEN"].decode(), env[b"REFERS"].decode(), len(copy)]))
    """
    (tmp_path / ".rayignore").write_text("ignored\n*.made\n")
    (tmp_path / "ignored").touch()
    overridden, refers, count = answer(running, "--working-dir", tmp_path, *program(running, text))
    assert (overridden, "$" in refers, count) == ("mine", False, 19)


@pytest.mark.long
def test_workers_on_every_node_have_files_that_are_too_large_for_rays_upload(running, tmp_path):
    text = """
        with open("large", "wb") as file:
            file.truncate(520 * 2**20)
        ray.init(runtime_env={"working_dir": ".", "excludes": ["*.log"]})
        look = lambda: [ray.get_runtime_context().get_node_id(), os.listdir(), os.stat("large")[6]]
        actors = [Actor.options(num_cpus=2).remote() for _ in range(2)]
        print("=", json.dumps(ray.get([actor.run.remote(look) for actor in actors])))
    """
    (tmp_path / "left-out.log").touch()
    size = ("--cpu", 2, "--bundles", 2)
    first, second = answer(running, *size, "--working-dir", tmp_path, *program(running, text))
    assert first[0] != second[0]
    assert first[1:] == second[1:] == [["large"], 520 * 2**20]


def test_the_jobs_apis_runtime_env_is_merged_with_the_programs_as_ray_does(running, tmp_path):
    text = """
        conflict = error_of(lambda: ray.init(runtime_env={"env_vars": {"JOBS": "mine"}}))
        ray.init(runtime_env={"env_vars": {"OWN": "2"}})
        names = ("JOBS", "OWN", "HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR")
        seen = ray.get(task.remote(lambda: [where()[:8], *map(os.environ.get, names)]))
        metadata = dict(ray._private.worker.global_worker.core_worker.get_job_config().metadata)
        print("=", json.dumps([str(conflict), seen, metadata]))
    """
    (tmp_path / "hooks.py").write_text("import os\ndef mark(): os.environ['HOOK'] = 'ran'")
    hook = {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "hooks.mark"}
    env = {"env_vars": {"JOBS": "1", **hook}, "worker_process_setup_hook": "hooks.mark"}
    config = json.dumps({"runtime_env": env, "metadata": {"team": "vision"}})
    variables = ("--env", f"RAY_JOB_CONFIG_JSON_ENV_VAR={config}", "--env", "JOBS=1")
    command = program(running, text)
    conflict, seen, metadata = answer(running, "--working-dir", tmp_path, *variables, *command)
    assert "because of a conflict" in conflict
    assert seen == ["raykorn-", "1", "2", "ran", None]
    assert metadata == {"team": "vision"}
