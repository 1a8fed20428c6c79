"""Queues' GPU and CPU budgets, for jobs and for pods. Start at `counter.py`."""
