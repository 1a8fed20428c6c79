"""Connects this process's standard streams, and its terminal, to a session."""

import os
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from raykorn.cluster.cli.logs import say_outage
from raykorn.cluster.cli.output import note
from raykorn.cluster.client.input import Input
from raykorn.cluster.client.session import Session
from raykorn.protocol.jobs import Window

STDIN = 0

Settings = list[Any]  # a terminal's, as `termios` has them


def window() -> Window:
    """The size of our terminal, whichever of the standard streams is one."""
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if columns and rows:
                return rows, columns
    columns, rows = shutil.get_terminal_size()
    return rows, columns


def connect(session: Session, *, pty: bool) -> int:
    """Until its process ends. Returns the exit code."""
    with ExitStack() as stack:
        stack.callback(session.stop_input)
        settings = None
        if pty and os.isatty(STDIN):
            settings = stack.enter_context(_raw_mode())
            stack.enter_context(_passing_on_resizes(session))
        piped = Input.if_piped(STDIN)
        is_forwarded = pty and (piped or os.isatty(STDIN))
        session.send_input(
            Input.of_descriptor(STDIN) if is_forwarded else piped or Input.of_bytes(b"")
        )
        code = session.copy_output(_write, partial(_during_outage, settings))
    session.finish_input()
    session.close()
    return code


def _write(stream: str, data: bytes) -> None:
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


@contextmanager
def _during_outage(settings: Settings | None) -> Iterator[None]:
    """The terminal is as usual meanwhile, so that Ctrl-C ends the wait rather than the task."""
    if settings:
        termios.tcsetattr(STDIN, termios.TCSANOW, settings)
    say_outage()
    yield
    note("the scheduler is back")
    if settings:
        tty.setraw(STDIN, termios.TCSANOW)


@contextmanager
def _raw_mode() -> Iterator[Settings]:
    """Keys such as Ctrl-C go to the task's terminal, which turns them into signals there."""
    settings = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)  # the default would discard what was typed ahead
    try:
        yield settings
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(STDIN, termios.TCSADRAIN, settings)


@contextmanager
def _passing_on_resizes(session: Session) -> Iterator[None]:
    resized = threading.Event()

    def pass_on() -> None:
        while resized.wait():
            resized.clear()
            session.resize(window())

    previous = signal.signal(signal.SIGWINCH, lambda *_: resized.set())
    resized.set()  # it may have changed while the job waited
    threading.Thread(target=pass_on, daemon=True).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, previous)
