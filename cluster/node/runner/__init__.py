"""Starts and reaps the tasks of one node.

It is a daemon that needs only the standard library, and its imports are relative, because it is
shipped to nodes that have no Raykorn. It outlives its agent and the scheduler, and dies with the
raylet, taking its tasks along. Its folder holds

    attempts/KEY     a claim, then a pid, then the end; made before the fork, so a start is unique
    forgotten/KEY    the same for an hour after the journal has the end, against a late start
    logs/JOB/        what each attempt wrote, until the scheduler has its copy
    uploads/, work/  what users sent, and each job's copy of its working directory
    code/            the shipped code
    runner.sock      one JSON request and one reply for each connection
"""
