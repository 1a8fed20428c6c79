"""Pods' volumes: where they let a pod run, and binding the claims that wait for their first pod.

Theory of operation
-------------------
The core chooses a pod's node, but knows nothing of volumes. So the shim tells it where the pod's
claims could be served, and chooses the volumes itself once the core has granted a node.

A claim whose class simply provisions can be served wherever that class allows, which is one more
node affinity (`constraints.py`). If it depends on free volumes or on a driver's reported capacity,
the answer changes with every bind. Pods with equal claims then share a *pool*, and the core is told
how many of them each node could serve (`limits.py`). So a bind changes a few numbers, and not the
ask of every waiting pod. A driver's limit on attached volumes is a pool too.

After the grant, `binding.py` reserves a volume for each claim or names the node to its provisioner.
The pod keeps its allocation, and is bound when Kubernetes has bound the last claim. All progress is
in the claims and volumes themselves, so a new shim simply goes on from there.
"""
