"""Kubernetes' objects, YuniKorn's labels and annotations, and the backend's commands and events."""
