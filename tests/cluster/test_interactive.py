"""`run --pty`, piped input and `exec`, through the real command, on two nodes."""

import hashlib
import os
import signal
import subprocess
import termios

import pytest

from raykorn.cluster import BadInput, Client, Forbidden
from raykorn.protocol.jobs import CLIENT_GONE
from tests.cluster.terminal import terminal
from tests.support import HANG_TIMEOUT, alive, eventually

pytestmark = pytest.mark.ray

ON_B = ("--selector", "rack=r2")


def client_of(cluster, token=None):
    return Client(cluster.state.api_url.read_text(), token or cluster.state.token.read_text())


def only_job(cluster):
    (job,) = eventually(lambda: cluster.get("/jobs"))
    return job["id"]


def test_a_terminal_has_keys_signals_and_its_size_and_is_left_as_it_was(running):
    with terminal(running, "run", "--pty", "--gpu", "1", "--", "bash", "--norc") as user:
        user.type("echo GPU=$CUDA_VISIBLE_DEVICES= $(stty size)\r", until="= 30 100")
        job = only_job(running)
        user.resize(40, 120)
        user.type(
            "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo re$((1))\r", "re1"
        )
        user.type("sh -c 'echo asleep$((2)); exec sleep 600'\r", until="asleep2")
        user.type("\x03", until="^C")
        user.type("echo status=$?; exit 7\r", until="status=130")
        assert user.process.wait(HANG_TIMEOUT) == 7
        assert termios.tcgetattr(user.slave) == user.settings
    assert f"GPU={running.job(job)['tasks'][0]['gpus'][0]}=" in running.output(job)


@pytest.mark.parametrize("flags", [("--pty",), ()], ids=["terminal", "pipe"])
def test_a_dropped_connection_ends_the_job_and_frees_its_capacity(running, flags):
    script = "trap '' TERM; " * bool(flags) + "echo $$ >pid; cat; touch saw-the-end"
    arguments = ("run", *flags, *ON_B, "--grace", "1h", "--", "sh", "-c", 'exec sh -c "$0"', script)
    with running.spawn(*arguments, stdin=subprocess.PIPE) as client:
        (pid,) = eventually(lambda: running.words("pid"))
        job = only_job(running)
        client.kill()
        assert running.wait(job, state="cancelled")["reason"] == CLIENT_GONE
    assert (alive(pid), (running.folder / "saw-the-end").exists()) == (False, False)
    eventually(lambda: not any(node["used"] for node in running.get("/nodes")))


def test_a_job_whose_client_goes_while_it_waits_is_cancelled(running):
    arguments = ("run", "--pty", "--selector", "rack=none", "--", "sh")
    with terminal(running, *arguments) as user:
        user.type("", until="is pending")
        job = only_job(running)
    assert running.wait(job, state="cancelled")["reason"] == CLIENT_GONE


def test_piped_input_arrives_exactly_and_again_for_a_retry(running):
    data = os.urandom(3_000_000)
    script = "sha256sum; [ $RAYKORN_ATTEMPT = 2 ]"
    arguments = ("run", *ON_B, "--retries", "1", "--", "sh", "-c", script)
    with running.spawn(*arguments, stdin=subprocess.PIPE, text=False) as client:
        output, errors = client.communicate(data, timeout=HANG_TIMEOUT)
    digests = output.decode().split()[::2]
    assert (client.returncode, set(digests)) == (0, {hashlib.sha256(data).hexdigest()}), errors


def test_a_shell_loop_keeps_its_input_unless_a_task_reads(running):
    loop = f"seq 3 | while read n; do '{running.program}' run -- echo line $n; done"
    output = subprocess.check_output(["sh", "-c", loop], env=running.env, text=True)
    assert output == "line 1\nline 2\nline 3\n"
    shared = f"seq 3 | {{ '{running.program}' run -- head -1; cat; }}"
    assert subprocess.check_output(["sh", "-c", shared], env=running.env, text=True) == "1\n"


def test_exec_runs_beside_the_task_with_its_environment_folder_and_gpus(running):
    job, pid = running.hold("task", gpu=1, env={"WORD": "mine"})
    script = "cat; echo $WORD $CUDA_VISIBLE_DEVICES $(cat task); echo wrong >&2; exit 4"
    with running.spawn("exec", job, "--", "sh", "-c", script, stdin=subprocess.PIPE) as command:
        output = command.communicate("piped ", timeout=HANG_TIMEOUT)
    (gpu,) = running.job(job)["tasks"][0]["gpus"]
    assert (*output, command.returncode) == (f"piped mine {gpu} {pid}\n", "wrong\n", 4)
    with client_of(running) as client:
        assert client.exec(job, ["stty", "size"], pty=True).stdout.strip() == b"24 80"
        missing = client.exec(f"{job}.0", ["no-such-program"])
        assert (missing.returncode, b"command not found" in missing.stderr) == (127, True)
        running.finish("task", job)
        assert running.output(job) == ""
        with pytest.raises(BadInput, match=f"{job} is not running"):
            client.exec(job, ["true"])


def test_a_dropped_exec_is_killed_and_its_task_goes_on(running):
    job, task = running.hold("task", selector={"rack": "r2"})
    with terminal(running, "exec", job, "--pty", "--", "sh") as user:
        user.type("trap '' HUP; echo $$ >shell; echo re$((1)); sleep 600\r", until="re1")
        user.process.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(running.words("shell")[0]))
    assert alive(task)
    running.finish("task", job)


def test_sessions_obey_the_jobs_access_rules(running):
    tokens = {
        "owner": running.create_token("ines"),
        "stranger": running.create_token("omar"),
        "reader": running.create_token("ines", role="reader"),
        "lead": running.create_token("lea", groups=["leads"]),
    }
    with client_of(running, tokens["owner"]) as owner:
        job = owner.submit(["sh", "-c", "read line; echo got $line"], queue="root.two", pty=True)
        eventually(lambda: owner.job(job).state == "running")
        for who in ("stranger", "reader"):
            with client_of(running, tokens[who]) as other, pytest.raises(Forbidden):
                other.exec(job, ["true"])
            actions = ("read", "write", "await-reader", "keep-alive")
            routes = [("POST", f"sessions/1/{action}") for action in actions]
            for method, route in (*routes, ("DELETE", "sessions/1"), ("POST", "keep-alive")):
                assert running.http(method, f"/v1/jobs/{job}/{route}", token=tokens[who])[0] == 403
        with client_of(running, tokens["lead"]) as lead:
            assert lead.exec(job, ["printenv", "RAYKORN_JOB_USER"]).stdout == b"ines\n"
        assert b"got words" in owner.attach(job, b"words\n").stdout
        assert owner.job(job).state == "succeeded"


def test_a_terminal_goes_on_after_the_api_and_the_shim_are_killed(running):
    with terminal(running, "run", "--pty", "--", "sh") as user:
        user.type("kept=4; echo re$((1))\r", until="re1")
        os.kill(running.get("/status")["api_pid"], signal.SIGKILL)
        eventually(lambda: running.get("/status"))
        running.kill("shim")
        user.type("echo re$kept; exit\r", until="re4")
        assert user.process.wait(HANG_TIMEOUT) == 0
