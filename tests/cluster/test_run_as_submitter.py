"""`isolation.run_as_submitter`, with two real OS users that these tests make and remove."""

import json
import os
import pwd
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from raykorn.cluster import Client
from tests.cluster.live import QUEUES, Cluster
from tests.support import alive, eventually, need, need_root, read

pytestmark = pytest.mark.ray

ANN, BOB, TEAM = (f"raykorn-{name}-{os.getpid()}" for name in ("ann", "bob", "team"))
WITHOUT_RAY = QUEUES.replace(
    "          - name: default\n",
    "          - name: default\n            properties: {raykorn.ray: disabled}\n",
)


@pytest.fixture(scope="session")
def with_two_users():
    need_root()
    need("useradd")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder.chmod(0o755)
        subprocess.run(["groupadd", TEAM], check=True)
        stack.callback(subprocess.run, ["groupdel", TEAM], check=True)
        for user, groups in ((ANN, TEAM), (BOB, "")):
            home = ["--create-home", "--home-dir", folder / user, "--key", "HOME_MODE=0700"]
            subprocess.run(
                ["useradd", "--no-log-init", *home, "--groups", groups, user], check=True
            )
            stack.callback(subprocess.run, ["userdel", user], check=True)
        (folder / "state").mkdir(mode=0o755)
        cluster = stack.enter_context(Cluster(folder))
        cluster.configure(extra="isolation: {run_as_submitter: true, cgroups: true}")
        (folder / "queues.yaml").write_text(WITHOUT_RAY)
        cluster.env["SSH_AUTH_SOCK"] = "root's agent"
        cluster.warnings = cluster.up().stderr
        del cluster.env["SSH_AUTH_SOCK"]
        yield cluster


@pytest.fixture
def as_user(with_two_users):
    def as_user(name, **token):
        cluster = with_two_users.in_folder(Path(tempfile.mkdtemp(dir=with_two_users.folder)))
        cluster.folder.chmod(0o755)
        cluster.env["RAYKORN_TOKEN"] = with_two_users.create_token(name, **token)
        return cluster

    yield as_user
    with_two_users.cancel_all()
    with_two_users.audit()


def shell(cluster, script, *flags, status=0):
    done = cluster.run("run", *flags, "--", "sh", "-c", script, status=status)
    return done.stdout + done.stderr


def test_a_task_has_its_users_ids_groups_home_and_folders(as_user):
    ann, home = as_user(ANN), pwd.getpwnam(ANN).pw_dir
    (ann.folder / "shipped").mkdir()
    (ann.folder / "shipped" / "file").write_text("mine\n")
    script = (
        'id -un; id -Gn; echo "$USER $HOME $SSH_AUTH_SOCK"; grep CapEff /proc/self/status;'
        " echo more >>file; cat file >/dev/stdout; stat -c '%U %a' . $TMPDIR; ls /proc/self/fd"
    )
    assert shell(ann, script, "--working-dir", "shipped").splitlines()[:12] == [
        *(ANN, f"{ANN} {TEAM}", f"{ANN} {home} ", "CapEff:\t0000000000000000"),
        *("mine", "more", f"{ANN} 700", f"{ANN} 700", "0", "1", "2", "3"),
    ]
    ann.env |= {"HOME": "/root", "USER": "root", "TMPDIR": "/tmp", "OTHER": "kept"}
    script = "echo $USER $HOME $OTHER; stat -c '%U %a' $TMPDIR"
    assert shell(ann, script, "--export").startswith(f"{ANN} {home} kept\n{ANN} 700\n")
    assert shell(ann, "echo $TMPDIR", "--export", "--env", "TMPDIR").startswith("/tmp\n")
    ann.folder.chmod(0o700)
    assert shell(ann, "pwd").startswith(f"{home}\n")
    assert f"{ANN}\n{ANN}\n" in shell(ann, "id -un; stat -c %U $(tty)", "--pty")


def test_a_task_can_reach_nothing_of_the_cluster_or_of_another_user(as_user, with_two_users):
    ann, bob, state = as_user(ANN), as_user(BOB), with_two_users.state
    (ann.folder / "shipped").mkdir()
    (ann.folder / "shipped" / "secret").write_text("ann's")
    script = "cp secret $TMPDIR; cp secret ~; echo $$ $PWD $TMPDIR $HOME; sleep 600"
    job = ann.submit(script, "--working-dir", "shipped")
    pid, *folders = eventually(lambda: ann.output(f"{job}.0").split())
    status = with_two_users.get("/status")
    files = [
        *(state.token, state.ray_token, state.journal, state.tokens),
        *(f"{folder}/secret" for folder in folders),
        *(f"/proc/{one}/environ" for one in (pid, status["supervisor_pid"])),
        f"/proc/{pid}/fd/1",
        f"{json.loads(read(state.ray))['temp']}/ray/session_latest/logs/gcs_server.out",
    ]
    assert all(map(os.path.exists, files))
    (cgroup,) = map(read, state.nodes.glob("*/a/cgroup"))
    tries = [
        *(f"head -c1 {file}" for file in files),
        *(f"ls {folder}" for folder in (state.path, Path(folders[0]).parent)),
        *(f"kill -9 {one}" for one in (pid, "$PPID", status["supervisor_pid"])),
        f"echo $$ >{cgroup}/{job}.0.1/cgroup.procs",
        f"echo 1 >{cgroup}/{job}.0.1/cgroup.kill",
    ]
    script = "\n".join(f"({one}) 2>&1 | grep -cE 'denied|not permitted'" for one in tries)
    refused = ["1"] * len(tries)
    assert shell(bob, script).split()[: len(tries)] == refused

    own = bob.submit("sleep 600", "--name", "own")
    eventually(lambda: bob.job(own)["state"] == "running")
    assert bob.run("exec", own, "--", "sh", "-c", f"id -un\n{script}").stdout.split() == [
        BOB,
        *refused,
    ]
    assert "cannot enter" in shell(bob, "ls", "--cwd", folders[0], status=126)
    assert "RAY_AUTH" not in shell(bob, "env")
    assert alive(pid)


def test_only_its_user_and_admins_can_exec_in_a_task(as_user, with_two_users):
    job = as_user(ANN).submit("sleep 600", "--queue", "root.two")
    eventually(lambda: with_two_users.job(job)["state"] == "running")
    lead = as_user(BOB, groups=["leads"])
    assert f"runs as {ANN}, so only they and admins" in lead.refuses(
        "exec", job, "--", "id", status=125
    )
    assert with_two_users.run("exec", job, "--", "id", "-un").stdout == f"{ANN}\n"
    lead.run("cancel", job)


def test_root_and_unknown_users_are_refused_unless_they_are_admins(as_user, with_two_users):
    assert "root is root" in as_user("root").refuses("submit", "true")
    assert "there is no OS user ghost" in as_user("ghost").refuses("submit", "true")
    assert shell(as_user("ghost", role="admin"), "id -un").startswith("root\n")
    assert shell(as_user(BOB, role="admin"), "id -un").startswith(f"{BOB}\n")
    job = with_two_users.submit("sleep 600")
    eventually(lambda: with_two_users.job(job)["state"] == "running")
    assert "root is root" in as_user("root").refuses("exec", job, "--", "id", status=125)


def test_a_queue_can_forbid_ray_programs_which_elsewhere_are_warned_of(as_user, with_two_users):
    ann = as_user(ANN)
    assert "root.default takes no Ray programs" in ann.refuses("submit", "--ray", "true")
    assert "`raykorn.ray: disabled` is not set for root, root.two" in with_two_users.warnings
    held = ann.run("submit", "--ray", "--hold", "--queue", "root.two", "true")
    assert f"runs as the nodes' own user and not as {ANN}" in held.stderr
    move = ("update", held.stdout.strip(), "--queue", "root.default")
    assert "takes no Ray programs" in ann.refuses(*move)


def test_up_names_what_the_node_cannot_enforce(with_two_users):
    (path,) = map(Path, map(read, with_two_users.state.nodes.glob("*/a/cgroup")))
    for name, text in (
        ("cpu", "CPU limits are not enforced"),
        ("memory", "memory limits are only"),
    ):
        has_controller = name in read(path / "cgroup.subtree_control").split()
        assert (f"on node a, {text}" in with_two_users.warnings) != has_controller
    assert "anyone can read" not in with_two_users.warnings


def test_a_python_call_runs_as_its_user_if_they_may_run_the_nodes_python(as_user):
    ann = as_user(ANN)
    client = Client(ann.state.api_url.read_text(), ann.env["RAYKORN_TOKEN"])
    with client, client.executor() as executor:
        call = executor.submit(os.getuid)
        if "users cannot run" in ann.warnings:
            assert "Permission denied" in str(call.exception())
        else:
            assert call.result() == pwd.getpwnam(ANN).pw_uid
