"""Kubernetes' objects, what YuniKorn's labels and annotations mean, and the backend's words."""
