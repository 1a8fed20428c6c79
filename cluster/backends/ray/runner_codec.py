"""Translates the backend's commands into the runner's, and the runner's events back."""

from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire
from raykorn.protocol.jobs import Used


def encode_command(command: b.NodeCommand) -> wire.Command:
    match command:
        case b.Start():
            return encode_start(command)
        case b.Recall():
            slot, keys = command.slot, command.keys
            return wire.Recall(type="Recall", slot=slot, node=command.node, keys=keys)
        case b.Stop():
            return wire.Stop(type="Stop", key=command.key, node=command.node)
        case b.SetTimeLimit():
            return wire.SetTimeLimit(
                type="SetTimeLimit",
                key=command.key,
                node=command.node,
                time_limit=command.time_limit,
            )
        case b.Forget():
            return wire.Forget(type="Forget", key=command.key, node=command.node)


def encode_start(start: b.Start) -> wire.Start:
    encoded: wire.Start = {
        "type": "Start",
        "key": start.key,
        "node": start.node,
        "command": start.command,
        "env": start.env,
        "devices": list(start.devices),
        "cwd": start.cwd,
        "fallback_cwd": start.fallback_cwd,
        "grace": start.grace,
        "time_limit": start.time_limit,
        "memory_limit": start.memory_limit,
        "working_dir": start.working_dir,
        "call": start.call,
        "confine_to": start.confine_to,
    }
    if start.slot not in ("", start.key):
        encoded["slot"] = start.slot
    if start.environment:
        encoded["environment"] = start.environment
    if start.resources:
        encoded["resources"] = start.resources
    if start.pty:
        encoded["pty"] = start.pty
    if start.input:
        encoded["input"] = True
    if job := start.ray_job:
        encoded["ray_job"] = wire.RayJob(
            submission_id=job.submission_id,
            metadata=job.metadata,
            runtime_env=job.runtime_env,
            py_modules=job.py_modules,
        )
    if start.fence_after:
        encoded["fence_after"] = start.fence_after
    if start.user:
        encoded["user"] = start.user
    if start.is_admins:
        encoded["is_admins"] = True
    return encoded


def decode_event(event: wire.Event | wire.Recalled) -> b.NodeEvent:
    if event["type"] == "Recalled":
        return b.Recalled(slot=event["slot"], node=event["node"], keys=event["keys"])
    if event["type"] == "Started":
        return b.Started(
            key=event["key"], node=event["node"], at=event["at"], warnings=event.get("warnings", [])
        )
    if event["type"] == "Measured":
        return b.Measured(
            key=event["key"],
            node=event["node"],
            at=event["at"],
            used=Used(**event["used"]),
            gpus_idle_since=event["gpus_idle_since"],
        )
    return b.Exited(
        key=event["key"],
        node=event["node"],
        at=event["at"],
        started=event.get("started"),
        code=event.get("code"),
        signal=event.get("signal"),
        stopped=event.get("stopped", False),
        timed_out=event.get("timed_out", False),
        excess_memory=event.get("excess_memory", 0),
        lost=event.get("lost", False),
        error=event.get("error", ""),
        disconnected=event.get("disconnected", False),
        warnings=event.get("warnings", []),
        used=Used(**event["used"]) if "used" in event else None,
    )
