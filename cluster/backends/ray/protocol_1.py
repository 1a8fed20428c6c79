"""Puts commands in the terms of an adopted runner of protocol 1, until its last task has ended."""

from pathlib import Path

from raykorn.cluster.node.runner.exported import exportable
from raykorn.cluster.node.runner.procfs import parse_environment
from raykorn.protocol import runner as wire


def downgrade(
    batch: list[wire.Command], uploads: Path
) -> tuple[list[wire.Command], list[wire.Recalled]]:
    """The commands that it understands, and the answers that give every successor back.

    This call blocks.
    """
    understood: list[wire.Command] = []
    recalled: list[wire.Recalled] = []
    for command in batch:
        if command["type"] == "SetTimeLimit":  # the attempt keeps the limit that it started with
            continue
        if command["type"] == "Recall":
            slot, keys = command["slot"], command["keys"]
        elif command["type"] == "Start" and "slot" in command:
            slot, keys = command["slot"], [command["key"]]
        else:
            understood.append(_start(command, uploads) if command["type"] == "Start" else command)
            continue
        recalled.append({"type": "Recalled", "slot": slot, "node": command["node"], "keys": keys})
    return understood, recalled


def _start(start: wire.Start, uploads: Path) -> wire.Start:
    """What such a runner cannot do is reported as lost, so that the task waits and says why."""
    if "failure" in start:
        return start
    start = start.copy()
    changes_user = "isolation" in start and start["isolation"]["run_as_submitter"]
    if changes_user or start.keys() & {"pty", "input", "ray_job"}:
        error = f"node {start['node']} can run this only once its tasks from before the upgrade end"
        start["failure"] = {"lost": True, "error": error}
    elif digest := start.get("environment"):
        text = (uploads / digest).read_bytes().decode(errors="replace").encode()  # JSON is UTF-8
        start["env"] = exportable(parse_environment(text)) | start["env"]
    return start
