"""Jobs that log what happens to them, so that the verdict need not trust the scheduler."""

import itertools
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import Unavailable

FENCE_AFTER = 15
CONFIG = f"""\
ray:
  fence_after: {FENCE_AFTER}s
  nodes:
    - {{name: a, resources: {{cpu: 4, memory: 8Gi, gpu: 1, probe: 4}}}}
    - {{name: b, resources: {{cpu: 4, memory: 8Gi, gpu: 1, probe: 4}}}}
queues: queues.yaml
api: {{port: 0}}
"""
QUEUES = """\
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: serial, resources: {max: {vcore: 1}}}
          - {name: limited, resources: {max: {vcore: 2}}}
          - {name: gangs, resources: {max: {vcore: 3}}}
          - {name: short, resources: {max: {vcore: 200m}}}
          - {name: watch}
"""
# How many tasks each queue's maximum allows.
MAX_RUNNING = {"serial": 1, "limited": 2, "gangs": 3, "short": 2}
TIME_LIMIT = 3  # of the jobs of the kind `deadline`
BACKLOG = 9  # more jobs are submitted while fewer than this are unfinished
SHORT_TASKS = 100  # in a job of the kind `short`; all but the first few run as successors

# Every task runs this. $1 is the task log, and $2 is the work to do between `start` and `end`.
_SCRIPT = """\
note() { echo "$2 $RAYKORN_JOB_ID $RAYKORN_TASK_INDEX $RAYKORN_ATTEMPT $(date +%s.%N)" >>"$1"; }
trap 'note "$1" term; exit 143' TERM
note "$1" start
sh -c "$2" "$1" &
wait $! && note "$1" end
"""
_UNTIL_THE_END = 'until [ -e "$0.over" ]; do sleep 0.3; done'


class Submitted(NamedTuple):
    id: str
    kind: str  # a queue's name, or canary, probe or deadline
    tasks: int  # how many it has


class Workload:
    def __init__(self, state: StateDir, folder: Path, seed: int) -> None:
        self._state = state
        self._random = Random(seed)
        self._over = threading.Event()
        self._feeder = threading.Thread(target=self._feed, daemon=True)
        self.task_log = folder / "task-log"
        self.jobs: list[Submitted] = []
        self.canary = ""  # the id of the job that runs throughout

    def begin(self) -> None:
        self.task_log.touch()
        # These tasks run from beginning to end, so that every kill has something to disturb.
        self.canary = self._submit("canary", _UNTIL_THE_END, cpu=0.5, count=2)
        self._feeder.start()

    def end(self) -> None:
        self._over.set()
        Path(f"{self.task_log}.over").touch()
        if self._feeder.is_alive():
            self._feeder.join(60)

    def probe(self) -> str:
        """Submit a gang that no other job competes with. It runs once all four actors work."""
        return self._submit("probe", "true", cpu=0, resources={"probe": 1}, count=2, gang=True)

    def _feed(self) -> None:
        kinds = itertools.cycle(["serial", "limited", "gangs", "serial", "deadline"])
        while not self._over.wait(0.2):
            with suppress(Unavailable), Api.at(self._state) as api:
                unfinished = [job["name"] for job in api.jobs(finished=False, with_tasks=False)]
                if "short" not in unfinished:
                    self._submit("short", "sleep 0.05", cpu=0.1, count=SHORT_TASKS)
                if len(unfinished) < BACKLOG:
                    self._submit_one(next(kinds))

    def _submit_one(self, kind: str) -> None:
        sleep = f"sleep {self._random.uniform(0.1, 1.5):.1f}"
        count = self._random.randint(2, 3)
        if kind == "deadline":
            self._submit(kind, "sleep 600", cpu=0.1, time_limit=TIME_LIMIT)
        elif kind == "gangs":
            self._submit(kind, sleep, count=count, gang=True)
        elif kind == "limited":
            self._submit(kind, sleep, count=count, gpu=0.5 if self._random.random() < 0.2 else 0.0)
        else:
            self._submit(kind, sleep)

    def _submit(self, kind: str, work: str, **options: object) -> str:
        """Retries with one idempotency key until it is answered, as a careful client would."""
        job: Json = {
            "command": ["sh", "-c", _SCRIPT, "sh", str(self.task_log), work],
            "name": kind,
            "queue": kind if kind in MAX_RUNNING else "watch",
            "grace": 2,
            **options,
        }
        key, deadline = uuid.uuid4().hex, time.monotonic() + 180
        while True:
            try:
                with Api.at(self._state) as api:
                    reply = api.call("POST", "/jobs", {"job": job}, {"Idempotency-Key": key})
                break
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
        id: str = reply["id"]
        self.jobs.append(Submitted(id, kind, job.get("count", 1)))
        return id
