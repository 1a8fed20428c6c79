"""Ends a program's worker whose node is cut off. The runner does so only for the driver."""

import os
import signal
import time
from threading import Thread

import ray

from .. import private
from ..runner.membership import Answer, Membership, clock, heartbeat_interval, heartbeat_timeout
from .grant import settings


def install_in_worker() -> None:
    if fence_after := settings().get("fence_after"):
        Thread(target=_watch, args=(fence_after, settings()["lease_key"]), daemon=True).start()


def _watch(fence_after: float, lease_key: str) -> None:
    node_id, timeout = ray.get_runtime_context().get_node_id(), heartbeat_timeout(fence_after)
    membership = Membership()
    membership.confirmed_at = clock()  # the node has just been given work
    while True:
        # The program may have held the GIL for long, so even a late check first asks again.
        asked_at = clock()
        patience = min(timeout, max(membership.confirmed_at + fence_after - asked_at, 1.0))
        try:
            answer = private.ask_about_node(private.own_gcs(), node_id, lease_key, patience)
        except ray.exceptions.RayError:
            asked_at = clock()
        else:
            membership.add(Answer(asked_at, *answer))
        if membership.confirmed_at + fence_after <= asked_at:
            is_leader = os.getpgrp() == os.getpid()
            os.kill(0 if is_leader else os.getpid(), signal.SIGKILL)
        time.sleep(heartbeat_interval(fence_after))
