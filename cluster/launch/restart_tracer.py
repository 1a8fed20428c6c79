"""Follows one actor's restarts, and traces the starts and stops that a kill cut short."""

import time
from pathlib import Path

from raykorn.actors.runtime.heartbeat import Heartbeat
from raykorn.actors.runtime.lifecycle import START, STOP
from raykorn.cluster.launch.actor_traces import incarnations
from raykorn.protocol.actor_calls import Restart
from raykorn.protocol.messages import SHIM
from raykorn.tracing.spans import Span, Step
from raykorn.tracing.tracer import Tracer

STOPPED = "the scheduler was stopped"
ORPHANED = "its supervisor died"
ELSEWHERE = "it ran under another scheduler"


class RestartTracer:
    def __init__(self, tracer: Tracer, spans: Path, cluster: str, actor: str) -> None:
        self._tracer = tracer
        self._spans = spans
        self._cluster = cluster
        self._actor = actor
        self._restart: Restart | None = None  # the one that is under way

    @property
    def spans_were_lost(self) -> bool:
        """Whether the incarnation that is being replaced kept its spans in another folder."""
        return self._restart is not None and self._restart.cause == ELSEWHERE

    def follow_earlier_supervisor(self, epoch: int, heartbeat: Heartbeat) -> None:
        """Before this supervisor's first incarnation, which has this epoch. It blocks."""
        skipped = int(self._actor == SHIM)  # `up` may take one of the shim's epochs for a commit
        earlier = range(max(epoch - 1 - skipped, 1), epoch)
        if found := incarnations(self._spans, self._cluster, self._actor, earlier):
            last, start, stop = found[-1]
            last_seen = max(span.end for span in (*start, *stop))
            died = max((heartbeat.last() or 0) / 1e9, last_seen)
            if not _has_root(start):
                self.cut_short(last, start[0].start if start else died, died, ORPHANED)
            if _has_root(stop):
                self._restart = Restart(self._actor, last, stop[0].start, stop[0].error or STOPPED)
            else:
                self.killed(last, stop[0].start if stop else died, died, ORPHANED, [])
                self._restart = Restart(self._actor, last, died, ORPHANED)
        elif epoch > 1 + skipped:
            now = time.time()
            self.killed(epoch - 1, now, now, ELSEWHERE, [])
            self._restart = Restart(self._actor, epoch - 1, now, ELSEWHERE)

    def ended(self, epoch: int, at: float, cause: str) -> None:
        self._restart = self._restart or Restart(self._actor, epoch, at, cause)

    def started(self, epoch: int) -> Restart | None:
        """The restart that is now over. There is none if this is the first incarnation of all."""
        restart, self._restart = self._restart, None
        return restart and restart._replace(started_epoch=epoch, started_at=time.time())

    def cut_short(self, epoch: int, began: float, ended: float, cause: str) -> None:
        """The root of a start that it did not live to finish."""
        root = Step(f"{START} {self._actor}", began, ended, cause)
        self._tracer.record_lifecycle(self._actor, epoch, START, [], root)

    def killed(
        self, epoch: int, began: float, ended: float, cause: str, releases: list[Step]
    ) -> None:
        """The stop of one that did not stop itself, with what was released for it."""
        root = Step(f"{STOP} {self._actor}", began, ended, cause)
        self._tracer.record_lifecycle(self._actor, epoch, STOP, releases, root)


def _has_root(trace: list[Span]) -> bool:
    return bool(trace) and trace[0].parent_id is None
