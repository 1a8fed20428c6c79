"""Sends the journal's events to the addresses under `notifications`. Start at `sender.py`."""
