"""Two teams and a gang share a small cluster. Every step is a command that you can type."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

HERE = Path(__file__).parent
RAYKORN = Path(sys.executable).with_name("raykorn")
REDRAW_EVERY = 0.5  # seconds
COLOURS = {"succeeded": "green", "running": "cyan", "pending": "bright_black", "failed": "red"}

console = Console(highlight=False)


def run_and_show(command: str) -> str:
    """Run a command as a user would, and show both."""
    console.print(Text(f"$ raykorn {command}", "bold"))
    arguments = [sys.executable if word == "python" else word for word in shlex.split(command)]
    output = subprocess.check_output([RAYKORN, *arguments], text=True, cwd=HERE.parent)
    console.out(output, end="")
    return output.strip()


def query(*arguments: str):
    return json.loads(subprocess.check_output([RAYKORN, *arguments, "--json"]))


def say(text: str) -> None:
    console.print(Text(f"\n{text}", "yellow"))


def render(queues: list[dict], jobs: list[dict]) -> Group:
    teams = Table("queue", "CPUs in use", "guaranteed", "max", "GPUs", box=None)
    for queue in queues:
        if queue["guaranteed"]:
            used, guaranteed, maximum = (
                int(queue[k].get("vcore", 0)) for k in ("used", "guaranteed", "max")
            )
            bar = Text.assemble(
                ("██" * min(used, guaranteed), "green"), ("▓▓" * (used - guaranteed), "yellow")
            )
            bar.append("··" * (maximum - used) + f" {used}")
            gpus = queue["used"].get("nvidia.com/gpu", 0)
            teams.add_row(queue["name"], bar, str(guaranteed), str(maximum), f"{gpus:g}")
    work = Table("job", "state", "tasks", "waits because", box=None)
    for job in jobs:
        marks = {"succeeded": "✓", "running": "▶", "pending": "·", "failed": "✗"}
        tasks = Text.assemble(*((marks[s] * job["counts"][s], c) for s, c in COLOURS.items()))
        why = next((t["reason"] for t in job["tasks"] if t["state"] == "pending"), "")
        work.add_row(job["name"], job["state"], tasks, Text(why))
    return Group(teams, "", work, "")


def watch(live: Live) -> None:
    """Redraw until every job has ended. Without a terminal, print whenever usage changes."""
    last = None
    while True:
        jobs, queues = query("jobs", "--all"), query("queues")
        live.update(frame := render(queues, jobs), refresh=True)
        if all(job["finished"] for job in jobs):
            return
        if (usage := [queue["used"] for queue in queues]) != last and not console.is_terminal:
            console.print(frame)
        last = usage
        time.sleep(REDRAW_EVERY)


def compete() -> None:
    say("Analytics comes first, and borrows idle CPUs up to its maximum of six.")
    crunch = "-- python examples/crunch.py"
    jobs = [run_and_show(f"submit --name report --queue root.analytics --count 10 {crunch} 8")]
    say("ML is guaranteed four, and takes them back. Its gang starts whole, or not at all.")
    jobs.append(run_and_show(f"submit --name sweep --queue root.ml --count 4 {crunch} 4"))
    gang = "--gang --count 4 --gpu 1 -- python examples/allreduce.py"
    jobs.append(run_and_show(f"submit --name train --queue root.ml {gang}"))
    console.print()
    with Live(console=console, auto_refresh=False) as live:
        watch(live)
    run_and_show(f"wait {' '.join(jobs)}")
    say("What the gang printed, and one member's path through the four actors.")
    run_and_show(f"logs {jobs[-1]}")
    run_and_show(f"trace {jobs[-1]}.0")
    run_and_show("audit")


def processes_of(folder: str) -> list[psutil.Process]:
    """Whatever was started by this demo inherits its state folder."""
    processes = psutil.process_iter(["environ"])
    ours = (p for p in processes if (p.info["environ"] or {}).get("RAYKORN_STATE_DIR") == folder)
    return [process for process in ours if process.pid != os.getpid()]


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="raykorn-demo-") as folder:
        os.environ["RAYKORN_STATE_DIR"] = folder
        os.environ.pop("RAYKORN_URL", None)
        os.environ.pop("RAYKORN_TOKEN", None)
        status = 0
        try:
            run_and_show("up --config ray-config.yaml")
            run_and_show("nodes")
            compete()
        except (KeyboardInterrupt, subprocess.CalledProcessError):
            status = 1
        finally:
            before = processes_of(folder)
            console.print()
            run_and_show("down")
        left = processes_of(folder)
        console.print(f"Processes before down: {len(before)}. Left now: {len(left)}.")
        return status or int(bool(left))


if __name__ == "__main__":
    sys.exit(main())
