"""Keeps an unmodified Ray program within the placement group that it was granted.

This runs inside the program and its workers, on nodes that may have no Raykorn. `sitecustomize`
notices the import of Ray, `driver` takes over `ray.init`, and `routing` sends each task and actor
into the grant. A placement group that the program makes becomes one of the grant's `slices`,
and `horizon` hides the rest of the cluster.
"""
