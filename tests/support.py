"""Small helpers for tests that deal with real processes, files and ports."""

import atexit
import importlib.util
import json
import os
import shutil
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest

from raykorn.cluster.launch import ports
from raykorn.protocol.errors import Unavailable

HANG_TIMEOUT = 120  # seconds; it only detects a hang, so it is far more than any step takes


def eventually(condition, timeout=HANG_TIMEOUT):
    """Poll until the condition returns something true, and return that.

    The pauses grow, so that a long wait takes little CPU from what it waits for.
    """
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            if result := condition():
                return result
        except Unavailable:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(1.3 * pause, 0.2)


def need(program):
    """Skip the test if the program is not on PATH. In CI, fail it."""
    if not shutil.which(program):
        missing(program)


def need_module(name):
    """Skip the test if the module cannot be imported. In CI, fail it."""
    if not importlib.util.find_spec(name):
        missing(name)


def need_root():
    if os.geteuid():
        cannot_run("this needs root")


def missing(name):
    cannot_run(f"{name} is not installed")


def cannot_run(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def reserved_port():
    """A port for a test's server, on which connections are refused until that server listens.

    It is reserved until the tests end, so no other program gets it while the server restarts.
    """
    holder = ports.reserve()
    atexit.register(holder.close)
    return holder.getsockname()[1]


def fetch(url):
    """The JSON at a URL, or None if there is none yet."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), without_proxy.open(url) as reply:
        return json.load(reply)


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read(path):
    """A file's text, which is empty if the file does not exist yet."""
    return path.read_text() if path.exists() else ""
