"""Keeps the log of a Ray daemon that has died, since Ray's folder is deleted with the cluster."""

import re
from contextlib import suppress
from pathlib import Path

# Ray's lines begin like `[2025-01-01 12:00:00,000 C 1234 1234] (raylet) file.cc:56: `. The letter
# is C for a fatal error, and E for another.
_ERROR = re.compile(r"^\[[^\]]* ([CE]) \d+ \d+\] (?:\(\w+\) )?\S+: +(.+)", re.MULTILINE)
_BOILERPLATE = re.compile(r"An unexpected system state has occurred.*?(?=Check failed)")
LAST_LINES = 50  # an error before these did not end the daemon
MAX_CAUSE = 300  # characters


def keep_log(temp: Path, daemon: str, logs: Path) -> tuple[Path, str]:
    """Move a daemon's output into one file in `logs`, which replaces that of its last death.

    Returns the file, and the error with which it ends, if any. Ray has capped its size.
    """
    kept, text, cause = logs / f"{daemon}.log", "", ""
    for stream in ("out", "err"):
        with suppress(OSError):
            path = temp / "ray/session_latest/logs" / f"{daemon}.{stream}"
            part = path.read_text(errors="replace")
            path.unlink()  # so that the node's next raylet uses the same name
            text, cause = text + part, _last_error(part) or cause
    with suppress(OSError):  # a full disk may be the very cause
        kept.write_text(text)
    return kept, cause


def _last_error(log: str) -> str:
    errors = _ERROR.findall("\n".join(log.splitlines()[-LAST_LINES:]))
    fatal = [message for level, message in errors if level == "C"]
    last: str = fatal[0] if fatal else errors[-1][1] if errors else ""
    return _BOILERPLATE.sub("", last).strip()[:MAX_CAUSE]
