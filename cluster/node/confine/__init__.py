"""Keeps an unmodified Ray program within its grant: the placement group that its job was given.

This runs inside the program and its workers, on nodes that may have no Raykorn.

    sitecustomize   notices that the program imports Ray, and installs the rest
    driver          wraps `ray.init`, so that the program's workers are confined too
    routing         sends each task and actor into the grant
    nested_groups   stands in for the placement groups that the program creates
    cluster_view    makes the grant look like the whole cluster

A program imports these from the copy that its runner was started with, and sends their source to
its workers. So one program never mixes two versions, even across an upgrade.
"""
