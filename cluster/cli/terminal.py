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

from raykorn.cluster.client.input import Input
from raykorn.cluster.client.session import Session
from raykorn.protocol.jobs import Window

STDIN = 0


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
        if pty and os.isatty(STDIN):
            stack.enter_context(_raw_mode())
            stack.enter_context(_passing_on_resizes(session))
        piped = Input.if_piped(STDIN)
        is_forwarded = pty and (piped or os.isatty(STDIN))
        session.send_input(
            Input.of_descriptor(STDIN) if is_forwarded else piped or Input.of_bytes(b"")
        )
        code = session.copy_output(_write)
    session.close()
    return code


def _write(stream: str, data: bytes) -> None:
    target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
    target.write(data)
    target.flush()


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Keys such as Ctrl-C go to the task's terminal, which turns them into signals there."""
    settings = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)  # the default would discard what was typed ahead
    try:
        yield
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
