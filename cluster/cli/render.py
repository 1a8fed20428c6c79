"""The API's answers as text."""

import shlex
import time

from raykorn.cluster.cli.output import amounts, plain, shorten, table
from raykorn.cluster.client.api import Json
from raykorn.protocol.resources import from_units, show_amount, show_name
from raykorn.protocol.units import show_duration

HOLDERS_SHOWN = 5
_HOLDERS_DO = {
    **dict.fromkeys(("ahead", "rivals", "reserved", "booked"), "wants"),
    "preemption": "would give up",
    "victims": "is giving up",
}
_NAME_THEIR_NODE = ("starting", "victims")


def actors(status: Json) -> str:
    rows = [
        (
            a["name"],
            a["state"],
            a["pid"],
            a["epoch"],
            a["step"],
            a["restarts"] or "",
            a["last_error"],
        )
        for a in status["actors"]
    ]
    return table(("ACTOR", "STATE", "PID", "EPOCH", "STEP", "RESTARTS", "LAST FAILURE"), rows)


def jobs(listed: list[Json]) -> str:
    several = len({job["user"] for job in listed}) > 1

    def row(job: Json) -> tuple[object, ...]:
        counts = job["counts"]
        done = job["count"] - counts["pending"] - counts["running"]
        name = shorten(job["name"] or shlex.join(job["command"]), 28)
        tally = (counts["running"], f"{done}/{job['count']}", _age(job["submitted"], None))
        return (
            job["id"],
            name,
            job["user"] * several,
            job["queue"],
            job["state"],
            *tally,
            job["reason"],
        )

    return table(
        ("JOB", "NAME", "USER", "QUEUE", "STATE", "RUNNING", "DONE", "AGE", "REASON"),
        map(row, listed),
    )


def job(job: Json) -> str:
    kind = "gang of " if job["gang"] else "Ray program with " if job["bundles"] else ""
    needs = f"{kind}{job['count'] * (job['bundles'] or 1)} x {amounts(job['resources'])}"
    what = {"Command": shlex.join(job["command"]), "Needs": needs}
    if job["groups"]:
        what = {
            f"[{g['name']}]": f"{g['count']} x {amounts(g['resources'])}: "
            + shlex.join(g["command"])
            for g in job["groups"]
        }
    facts = {
        "Job": job["id"] + (f" ({job['name']})" if job["name"] else ""),
        "State": job["state"] + (f": {job['reason']}" if job["reason"] else ""),
        "Queue": f"{job['queue']}, priority {job['priority']}, user {job['user']}",
        **what,
        "Submitted": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job["submitted"])),
    }
    rows = [
        (
            *(task["id"], task["pod"], task["group"], task["state"], task["attempt"]),
            ",".join(dict.fromkeys(task["bundles"])) or task["node"],
            ",".join(map(str, task["gpus"])),
            _age(task["started"], task["finished"]),
            *(task["exit_code"], task["reason"]),
        )
        for task in job["tasks"]
    ]
    tasks = table(
        ("TASK", "POD", "GROUP", "STATE", "ATTEMPT", "NODE", "GPUS", "TIME", "EXIT", "REASON"), rows
    )
    return "\n".join([*(f"{name:10} {plain(text)}" for name, text in facts.items()), "", tasks])


def why(answer: Json) -> str:
    head = f"{answer['id']} is {answer['state']}"
    if not answer["obstacles"]:
        ending = ", and nothing of it waits" if answer["state"] == "running" else ""
        return plain(f"{head}: {answer['summary']}" if answer["summary"] else head + ending)
    lines = [f"{head}{', and more of its tasks wait' * (answer['state'] == 'running')}:"]
    for obstacle in answer["obstacles"]:
        where = shorten(", ".join(obstacle["nodes"]), 40)
        named = where and obstacle["kind"] not in _NAME_THEIR_NODE
        lines.append(plain(f"  * {obstacle['text']}{f' ({where})' * bool(named)}"))
        holders = obstacle["holders"][: HOLDERS_SHOWN * (obstacle["kind"] != "dependency")]
        verb = _HOLDERS_DO.get(obstacle["kind"], "holds")
        lines += [
            plain(
                f"      {h['job'] or 'foreign work'} {verb} {amounts(h['resources']) or 'a place'}"
            )
            for h in holders
        ]
        if holders and (more := len(obstacle["holders"]) - len(holders) + obstacle["more_holders"]):
            lines.append(f"      and {more:,} more")
    if answer["estimate"]:
        lines.append(estimate(answer["estimate"]))
    return "\n".join(lines)


def estimate(given: Json) -> str:
    if (start := given["start"]) is None:
        return plain(f"Its start cannot be estimated: {given['note']}.")
    if (left := start - time.time()) < 1:
        return "Estimated start: now."
    clock = time.strftime(
        "%H:%M:%S" if left < 12 * 3600 else "%Y-%m-%d %H:%M", time.localtime(start)
    )
    terms = "room is held for it" if given["booked"] else "if no later job goes ahead"
    return f"Estimated start: by {clock}, in {show_duration(round(left))}; {terms}."


def queues(listed: list[Json]) -> str:
    rows = [
        (
            queue["name"],
            "draining" if queue["draining"] else "",
            *(amounts(queue[column]) for column in ("used", "guaranteed", "max", "pending")),
            str(queue["running_jobs"]) + (f"/{queue['max_jobs']}" if queue["max_jobs"] else ""),
            queue["waiting_jobs"],
        )
        for queue in listed
    ]
    return table(
        ("QUEUE", "STATE", "USED", "GUARANTEED", "MAX", "PENDING", "RUNNING", "WAITING"), rows
    )


def nodes(listed: list[Json]) -> str:
    names = list(dict.fromkeys(name for node in listed for name in node["capacity"]))

    def row(node: Json) -> tuple[object, ...]:
        used, capacity = from_units(node["used"]), from_units(node["capacity"])
        usage = [
            f"{show_amount(n, used.get(n, 0))}/{show_amount(n, capacity[n])}"
            if n in capacity
            else ""
            for n in names
        ]
        labels = ",".join(f"{name}={value}" for name, value in node["labels"].items())
        state = "drained" if node["drained"] else "ready"
        return (
            node["name"],
            state,
            node["tasks"],
            *usage,
            amounts(node["foreign"]),
            node["reserved_for"],
            labels,
        )

    header = (
        "NODE",
        "STATE",
        "TASKS",
        *(show_name(n).upper() for n in names),
        "FOREIGN",
        "RESERVED FOR",
        "LABELS",
    )
    return table(header, map(row, listed))


def _age(start: float | None, end: float | None) -> str:
    return "" if start is None else show_duration(max(round((end or time.time()) - start, 2), 0))
