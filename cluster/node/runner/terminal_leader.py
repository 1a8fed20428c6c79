"""Leads the session of a command that has a terminal, and exits as that command does.

When a session's leader exits, the kernel sends SIGHUP to the terminal's foreground group. Were the
command the leader, its children would lose their grace, and its `tee` the last of its output.

The runner starts this as a script. Its arguments are the program's path, and then the command.
"""

import os
import signal
import sys
from contextlib import suppress

TERMINAL = 0
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def main(program: str, command: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_SETMASK, CATCHABLE)  # the command gets its own SIGTERM
    if not (child := os.fork()):
        _become(program, command)
    signal.signal(signal.SIGHUP, lambda *_: _hang_up(child))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
        os.killpg(child, signal.SIGCONT)  # after Ctrl-Z, there is no shell to resume it
    with suppress(OSError):  # the terminal may have been hung up
        os.tcsetpgrp(TERMINAL, os.getpid())
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        if -code in CATCHABLE:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    return code


def _become(program: str, command: list[str]) -> None:
    with open("/proc/self/environ", "rb") as file:  # Python has added to `os.environ`
        env = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
    try:
        os.setpgid(0, 0)
        os.tcsetpgrp(TERMINAL, os.getpid())
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execve(program, command, env)
    except OSError as error:
        print(f"raykorn: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _hang_up(child: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGHUP)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
