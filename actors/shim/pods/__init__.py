"""The shim for Kubernetes. The API server is its truth; the journal only mirrors it for readers.

An event changes what is known and marks pods as stale. Each turn then moves the core toward what
those pods call for, so a repeated or missed event heals.
"""
