"""Pods on Kubernetes. kubernetes-asyncio gives credentials and transport; the rest is raw JSON."""
