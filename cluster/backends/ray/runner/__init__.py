"""Starts and reaps the tasks of one node.

It is a daemon that needs only the standard library. It outlives its agent and the scheduler, and
dies with the raylet, taking its tasks along. Its folder holds

    attempts/KEY     a claim, then a pid, then the end; made before the fork, so a start is unique
    logs/JOB/        what each attempt wrote
    runner.sock      one JSON request and one reply for each connection
"""
