"""The shim for Kubernetes. Start reading at `machine`.

The API server is the source of truth. The journal only records what it shows, for the CLI, the
console and traces.

The shim works as a Kubernetes controller does. An event updates the shim's cache and marks the pods
that it affects as dirty. The shim then reconciles those pods: it works out what the core should
hold for each, and sends the difference. So a repeated event is harmless, and the next event about a
pod makes up for one that was missed.
"""
