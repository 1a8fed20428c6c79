"""Works out the tasks of a `rerun --failed`. `Spec.indexes` reads the result."""

from collections.abc import Iterable
from itertools import chain

from msgspec.structs import replace

from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import Spec, Subset

MAX_RANGES = 10_000  # of consecutive indexes; every change of the job's record writes them all


def without_tasks(spec: Spec, succeeded: Iterable[int]) -> Spec:
    """The spec with a subset of all its other tasks. `succeeded` is in order."""
    ranges: list[tuple[int, int]] = []
    old = spec.subset or Subset(spec.count, [(0, 0)])
    ends = chain((position for position, _ in old.ranges[1:]), [spec.count])
    to_skip, count = iter(succeeded), 0
    skipped = next(to_skip, old.of)
    for (position, index), end in zip(old.ranges, ends, strict=True):
        stop = index + end - position
        while index < stop:
            if index == skipped:
                index, skipped = index + 1, next(to_skip, old.of)
                continue
            ranges.append((count, index))
            count, index = count + min(skipped, stop) - index, min(skipped, stop)
            if len(ranges) > MAX_RANGES:
                raise BadInput(
                    f"the tasks that did not succeed form more than {MAX_RANGES:,} separate ranges"
                )
    return replace(spec, count=count, subset=Subset(old.of, ranges))
