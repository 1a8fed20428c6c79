"""The runner: a daemon that starts and reaps the tasks of one node.

It is shipped to nodes that have no Raykorn, so it uses only the standard library, and its imports
are relative. The types of `protocol/runner.py` are imported only for the type checker.

A runner outlives its agent and the scheduler. When the node's raylet dies, it kills its tasks and
exits. When the node is cut off, it kills them too: see `fence.py`. Its folder holds

    records          each start, exit and recall, appended as a line of JSON
    runners          each runner that has had the folder, likewise
    logs/JOB/        each attempt's output, until the scheduler has its copy
    uploads/, work/  what users sent, and each job's copy of its working directory
    code/            the shipped code, in a folder for each version
    cgroup           the path of its cgroup, if it has made one
    runner.sock      takes one JSON request, and gives one reply, for each connection
    runner.lock      locked by the live runner, so that there is only one
"""
