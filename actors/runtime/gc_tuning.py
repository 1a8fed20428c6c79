"""Python's garbage collector, set for a process that holds many small, long-lived records."""

import gc


def tune_garbage_collector() -> None:
    """With the default thresholds it scans all those records again and again, and frees nothing."""
    gc.freeze()  # what is loaded by now lives as long as the process
    # The middle generation is collected every other time, which keeps each such pause short.
    gc.set_threshold(50_000, 0, 80)
