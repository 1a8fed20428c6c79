"""The shim stands between the core and a backend: `jobs` for Ray, and `pods` for Kubernetes."""
