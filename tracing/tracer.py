"""Takes an actor's span records, and writes them without ever making the actor wait.

The actor's own thread only appends records to its spool. One thread samples and stores them. If
there is a collector, it hands them on to a second thread, which gives them ids and exports them.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from raykorn.tracing.export import chosen_export, is_disabled, proxy_exceptions
from raykorn.tracing.spans import (
    RUN,
    SUBMIT,
    Span,
    SpanRecord,
    Step,
    lifecycle_key,
    service_name,
    span_id,
    task_of,
    trace_id,
)
from raykorn.tracing.spool import Segment, Spool
from raykorn.tracing.store import MAX_SPANS, SpanStore

if TYPE_CHECKING:
    from raykorn.tracing.otel import Exporter

BUFFERED_FOR_EXPORT = 50_000  # beyond this, the oldest are dropped
SPOOLED_FOR_EXPORT = 100  # files; beyond this, the oldest spans wait for the collector in memory
BATCH_DELAY = 0.05  # how long a writer waits for more spans before it writes
MAX_BATCH = 1000

T = TypeVar("T")

log = logging.getLogger(__name__)


class Tracer:
    def __init__(self, cluster: str, actor: str, folder: Path) -> None:
        self._cluster = cluster
        self._service = service_name(actor)
        self._disabled = is_disabled(os.environ)
        self._sampler = None if self._disabled else _choose_sampler(cluster)
        self._exporting = None
        if collectors := chosen_export(os.environ).collectors:
            from raykorn.tracing.otel import Exporter

            os.environ.update(proxy_exceptions(os.environ))
            self._exporting = _Exporting(Exporter(list(collectors), cluster, actor))
        self._spool = Spool(folder, cluster, actor)
        store = SpanStore(folder, cluster, actor)
        self._storing = _Storing(self._spool, self._sampler, store, self._exporting)
        self._storing.wake()  # an earlier incarnation may have left spans

    def sampled(self, key: str) -> bool:
        return not self._disabled and (self._sampler is None or self._sampler(task_of(key)))

    def traceparent(self, key: str) -> str:
        """The W3C header that nests a task's own spans under its run."""
        trace, run = trace_id(self._cluster, task_of(key)), span_id(self._cluster, key, RUN)
        return f"00-{trace}-{run}-{'01' if self.sampled(key) else '00'}"

    def record(self, records: list[SpanRecord]) -> None:
        """Once this returns, a kill does not lose them. The caller must not change them."""
        if records and not self._disabled:
            now, records = time.time(), records[-MAX_SPANS:]
            for record in records:
                if record.end is None:
                    record.end = now
            self._spool.append(records, ())
            self._storing.wake()

    def record_whole(self, spans: list[Span]) -> None:
        """For spans that have their ids already. These are never sampled away."""
        if not self._disabled:
            self._spool.append((), spans)
            self._storing.wake()

    def record_lifecycle(
        self, actor: str, epoch: int, event: str, steps: list[Step], whole: Step | None
    ) -> None:
        """Record steps of an actor's start or stop.

        `whole` is the root span, which is given once the start or the stop is over.
        """
        key = lifecycle_key(actor, epoch, event)
        trace, root = trace_id(self._cluster, task_of(key)), span_id(self._cluster, key, SUBMIT)

        def span_for(step: Step, id: str, parent_id: str | None) -> Span:
            return Span(
                service=self._service,
                name=step.name,
                trace_id=trace,
                span_id=id,
                parent_id=parent_id,
                start=step.start,
                end=step.end,
                attributes={"raykorn.actor": actor, "raykorn.epoch": epoch},
                error=step.error,
            )

        spans = [span_for(step, span_id(self._cluster, key, step.name), root) for step in steps]
        self.record_whole([*spans, span_for(whole, root, None)] if whole else spans)

    def close(self, timeout: float = 1.0) -> None:
        """Flush what can be flushed in time. A collector that is down does not hold up a stop."""
        deadline = time.monotonic() + timeout
        self._storing.finish()
        for writer in filter(None, (self._storing, self._exporting)):
            writer.join(max(deadline - time.monotonic(), 0))


def _choose_sampler(cluster: str) -> Callable[[str], bool] | None:
    """Tells whether a task is traced, and every actor comes to the same answer.

    None means that all are, as with the SDK's default sampler.
    """
    if "OTEL_TRACES_SAMPLER" not in os.environ:
        return None
    from raykorn.tracing.otel import configured_sampler

    keeps = configured_sampler()
    return lru_cache(maxsize=16384)(lambda task: keeps(trace_id(cluster, task)))


class _Writer(threading.Thread):
    """Writes in rounds, and sleeps while there is nothing to write."""

    def __init__(self) -> None:
        super().__init__(name="raykorn-spans", daemon=True)
        self._woken = threading.Event()
        self._finishing = threading.Event()
        self.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def finish(self) -> None:
        self._finishing.set()
        self._woken.set()

    def run(self) -> None:
        last = False
        while not last:
            self._woken.wait()
            self._finishing.wait(BATCH_DELAY)
            self._woken.clear()
            last = self._finishing.is_set()
            self.write_round()
        self.close()

    def write_round(self) -> None:
        """What arrives meanwhile waits for the next round, or the batches would be tiny."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _Exporting(_Writer):
    """Feeds the collector from bounded buffers, and then deletes the spool's files."""

    def __init__(self, exporter: "Exporter") -> None:
        self._exporter = exporter
        self._lock = threading.Lock()
        self._records: deque[SpanRecord] = deque(maxlen=BUFFERED_FOR_EXPORT)
        # Starts and stops have a buffer of their own, so that a burst of tasks cannot drop them.
        self._spans: deque[Span] = deque(maxlen=BUFFERED_FOR_EXPORT)
        self._files: deque[Segment] = deque()  # those with spans that are not exported yet
        super().__init__()

    def put(self, segment: Segment) -> None:
        with self._lock:
            self._records += segment.records
            self._spans += segment.spans
            self._files.append(Segment(segment.path))
            if len(self._files) > SPOOLED_FOR_EXPORT:
                self._files.popleft().delete()
        self.wake()

    def write_round(self) -> None:
        with self._lock:
            records, spans, files = list(self._records), list(self._spans), list(self._files)
            for buffer in (self._records, self._spans, self._files):
                buffer.clear()
        _write_in_batches(spans, self._exporter.write_spans)
        _write_in_batches(records, self._exporter.write_records)
        for file in files:
            file.delete()

    def close(self) -> None:
        self._exporter.close()


class _Storing(_Writer):
    """Passes what is sampled to the store, and to the exporter's thread if there is one."""

    def __init__(
        self,
        spool: Spool,
        sampler: Callable[[str], bool] | None,
        store: SpanStore,
        exporting: _Exporting | None,
    ) -> None:
        self._spool = spool
        self._sampler = sampler
        self._store = store
        self._exporting = exporting
        super().__init__()

    def write_round(self) -> None:
        for segment in self._spool.take():
            del segment.records[:-MAX_SPANS]
            if sampler := self._sampler:
                segment.records = [one for one in segment.records if sampler(task_of(one.key))]
            _write_in_batches(segment.spans, self._store.write_spans)
            _write_in_batches(segment.records, self._store.write_records)
            if self._exporting:
                self._exporting.put(segment)
            else:
                segment.delete()

    def close(self) -> None:
        if self._exporting:
            self._exporting.finish()
        self._store.close()


def _write_in_batches(items: Sequence[T], write: Callable[[list[T]], None]) -> None:
    for first in range(0, len(items), MAX_BATCH):
        batch = list(items[first : first + MAX_BATCH])
        try:
            write(batch)
        except Exception as error:
            log.warning("dropped %d spans: %s", len(batch), error)
