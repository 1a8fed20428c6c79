"""Python's garbage collector, set for a process that holds many small, long-lived records."""

import gc


def tune_garbage_collector() -> None:
    """By default it walks them all again and again, to find nothing."""
    gc.freeze()  # modules, which never go
    gc.set_threshold(20_000, 20, 20)
