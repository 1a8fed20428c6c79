"""Quantities and durations: as people type them, and as YuniKorn's file spells them."""

import math
import re
from datetime import datetime, timezone
from fractions import Fraction

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.resources import CPU, DIVISIBLE, GPU, LARGEST, MEMORY, MILLI

# The factor of each suffix, in lower case: k is 1000, and ki is 1024.
_SCALES = {"": 1}
for _power, _letter in enumerate("kmgtpe", start=1):
    _SCALES[_letter] = 1000**_power
    _SCALES[_letter + "i"] = 1024**_power

_NUMBER = r"[0-9]{1,24}(?:\.[0-9]{0,24})?|\.[0-9]{1,24}"
_USER_AMOUNT = re.compile(rf"((?:{_NUMBER})(?:[eE][+-]?[0-9]{{1,2}})?)\s*([A-Za-z]{{0,3}})")
_QUOTA = re.compile(r"([0-9]{1,24})\s*(m|k|[MGTPE]|[KMGTPE]i)?")

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SECONDS |= {"d": 86400, "w": 7 * 86400}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*({'|'.join(_SECONDS)})\s*")
# As in Slurm, `1-12:30` is days, hours and minutes, while `12:30` is minutes and seconds.
_WITH_DAYS = re.compile(r"(?P<d>[0-9]+)-(?P<h>[0-9]+)(?::(?P<m>[0-9]+)(?::(?P<s>[0-9]+))?)?")
_WITHOUT_DAYS = re.compile(r"(?:(?P<h>[0-9]+):)?(?P<m>[0-9]+):(?P<s>[0-9]+)")
LONGEST = 100 * 365 * 86400  # the longest duration, in seconds


def parse_amount(name: str, value: object) -> int:
    """Read `0.5`, `500m`, `4G`, `4GB` or `4GiB` as an amount of the named resource."""
    example = {CPU: "2, 0.5 or 500m", MEMORY: "512Mi, 4G or 4GiB", GPU: "1 or 0.5"}.get(name, "3")
    unreadable = BadInput(f"{quote(value)} is not an amount; write, for example, {example}")
    if not (match := _USER_AMOUNT.fullmatch(str(value).strip())):
        raise unreadable
    amount, suffix = Fraction(match[1]), match[2]
    if name in DIVISIBLE:
        if suffix not in ("", "m"):
            raise unreadable
        amount *= 1 if suffix else MILLI
    elif suffix == "m":
        raise BadInput(f"{quote(value)} means thousandths; for millions write {match[1]}M")
    elif scale := _SCALES.get(suffix.lower().removesuffix("b")):
        amount *= scale
    else:
        raise unreadable
    if name == MEMORY:
        amount = Fraction(math.ceil(amount))  # a fraction of a byte is rounded up
    if amount.denominator != 1:
        step = "a thousandth" if name in DIVISIBLE else "one"
        raise BadInput(f"{quote(value)} is too fine; the smallest step is {step}")
    return _bounded(int(amount), value)


def parse_quota(name: str, text: str) -> int:
    """Read a quantity of queues.yaml, where YuniKorn allows fewer forms than `parse_amount`."""
    match = _QUOTA.fullmatch(text.strip())
    if not match or (match[2] == "m" and name != CPU):
        hint = "1500m for 1.5" if name == CPU else "k, M, G, T, Ki, Mi, Gi or Ti"
        raise BadInput(f"{quote(text)} is not a whole number with an optional suffix ({hint})")
    if match[2] == "m":
        return _bounded(int(match[1]), text)
    scale = _SCALES[(match[2] or "").lower()]
    return _bounded(int(match[1]) * scale * (MILLI if name in DIVISIBLE else 1), text)


def _bounded(amount: int, value: object) -> int:
    if amount > LARGEST:
        raise BadInput(f"{quote(value)} is too large for 64 bits")
    return amount


def parse_duration(value: object, longest: float = LONGEST) -> float:
    """Read `90`, `90s` or `1h30m` as seconds, and Slurm's forms that have a colon or a dash."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    elif clock := _WITH_DAYS.fullmatch(text) or _WITHOUT_DAYS.fullmatch(text):
        text = "".join(f"{count}{unit}" for unit, count in clock.groupdict().items() if count)
    if not text or len(text) > 100 or _DURATION_PART.sub("", text):
        raise BadInput(
            f"{quote(value)} is not a duration; write, for example, 90s, 1h30m or 01:30:00"
        )
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    if seconds > longest:
        raise BadInput(f"{quote(value)} is more than 100 years")
    return seconds


def show_duration(seconds: float) -> str:
    """In at most two units, as in `4ms`, `3s` or `1h30m`."""
    if seconds < 1:
        return f"{seconds * 1000:.3g}ms" if seconds < 0.9995 else "1s"
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (rest, "s")]
    first = next(place for place, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[first : first + 2] if count)


def show_time(seconds: float) -> str:
    """For messages that are read in any time zone, as in `2026-03-01 09:30 UTC`."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
