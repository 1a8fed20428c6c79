"""Keeps an unmodified Ray program within its grant: the placement group that its job was given.

This runs inside the program and its workers, on nodes that may have no Raykorn.

    sitecustomize   notices that the program imports Ray, and installs the rest
    driver          wraps `ray.init`, so that the program's workers are confined too
    variables       gives the workers the program's environment variables,
    interpreter     its Python,
    working_dir     and its files
    worker          sets up each worker
    fence           ends a worker whose node is cut off
    routing         sends each task and actor into the grant
    cluster_view    makes the grant look like the whole cluster
    nested_groups   stands in for the placement groups that the program creates
    allocator       runs those groups, and explains how they work
    holders         holds their resources in the grant
    group_state     queues the work of one group
    bundles         chooses where a bundle goes, and counts its use
    watcher         tells the allocator when a task or an actor has ended
    leases          shows a task or an actor its share of a bundle
    private         has every use of Ray's internals

A program imports these from the copy that its runner was started with, and sends their source to
its workers. So one program never mixes two versions, even across an upgrade.
"""
