"""Runs in the guest of `guest.py`, which has only the standard library. It drives a real runner."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
WANTED = {"cgroups": True, "run_as_submitter": False}
MIB = 2**20


class Runner:
    def __init__(self, name):
        self.folder = Path("/tmp", name)
        self.folder.mkdir()
        self.cgroup = CGROUPS / f"raykorn-owner-{name}"
        self.raylet = subprocess.Popen(["/bin/sleep", "600"])
        arguments = [self.folder, name, "owner", str(self.raylet.pid)]
        subprocess.run([sys.executable, "-S", "-m", "raykorn_node.runner", *arguments], cwd="/code")
        while not (self.folder / "runner.sock").exists():
            time.sleep(0.1)
        time.sleep(0.5)

    def ask(self, **request):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.folder / "runner.sock"))
            connection.sendall(json.dumps(request).encode() + b"\n")
            return json.loads(connection.makefile().readline())

    def command(self, **command):
        self.ask(protocol=2, epoch=1, commands=[command], log_size=MIB, log_folder="/tmp/logs")

    def start(self, key, script, cpus=1):
        unused = dict.fromkeys(("cwd", "fallback_cwd", "working_dir", "call", "time_limit"), "")
        self.command(
            type="Start",
            key=key,
            command=["/bin/sh", "-c", script],
            grace=0,
            env={"RAYKORN_CPUS": str(cpus)},
            memory_limit=64 * MIB,
            devices=[],
            **{"isolation": WANTED, **unused},
        )

    def wait_for_exit(self, key):
        while True:
            for event in self.ask(protocol=2, epoch=1, cursor=["", 0])["events"]:
                if (event["type"], event["key"]) == ("Exited", key):
                    return event
            time.sleep(0.2)

    def end(self):
        self.raylet.kill()
        while (self.folder / "runner.sock").exists():
            time.sleep(0.1)


def allocating(mib):
    return f"{sys.executable} -S -c 'b\"x\" * {mib * MIB}'"


def main():
    runner = Runner("a")
    found = {"shortfalls": runner.ask(isolation=WANTED)["shortfalls"]}
    runner.start("job-1.0.1", "for _ in 1 2; do while :; do :; done & done; wait", cpus=0.25)
    time.sleep(5)
    found["cpu.max"] = (runner.cgroup / "job-1.0.1" / "cpu.max").read_text().strip()
    counts = (runner.cgroup / "job-1.0.1" / "cpu.stat").read_text().split()
    found["throttled"] = int(counts[counts.index("nr_throttled") + 1])
    runner.command(type="Stop", key="job-1.0.1")
    exited = runner.wait_for_exit("job-1.0.1")
    found["cpu_share"] = exited["used"]["cpu_seconds"] / (exited["at"] - exited["started"])
    runner.start("job-2.0.1", f"{allocating(200)}; sleep 600")
    found["greedy"] = runner.wait_for_exit("job-2.0.1")
    runner.start("job-3.0.1", allocating(40))
    found["modest"] = runner.wait_for_exit("job-3.0.1")
    runner.end()
    found["left"] = [path.name for path in CGROUPS.iterdir() if path.is_dir()]

    (CGROUPS / "service").mkdir()
    (CGROUPS / "service" / "cgroup.procs").write_text(str(os.getpid()))
    found["shortfalls_in_a_service"] = Runner("b").ask(isolation=WANTED)["shortfalls"]
    print("FOUND", json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
