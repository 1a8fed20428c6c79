"""How every benchmark reports."""

from collections.abc import Callable
from statistics import median


def spread(values: list[float], unit: str) -> str:
    """The median, followed by the minimum and the maximum."""
    digits = 2 if median(values) < 10 else 1 if median(values) < 100 else 0
    middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} {unit} ({least} to {most})"


def compare(unit: str, rounds: int, sides: dict[str, Callable[[], float]]) -> None:
    """The two sides take turns, so that a change in the machine's load falls on both."""
    results = [[measure() for measure in sides.values()] for _ in range(rounds)]
    ours, theirs = zip(*results, strict=True)
    for name, values in zip(sides, (ours, theirs), strict=True):
        print(f"  {name:16} {spread(list(values), unit)}")
    print(f"  {'ratio':16} {median(ours) / median(theirs):.3f}")
