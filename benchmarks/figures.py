"""How every benchmark reports."""

from collections.abc import Callable
from statistics import median


def spread(values: list[float], unit: str) -> str:
    """The median, followed by the minimum and the maximum."""
    digits = 2 if median(values) < 10 else 1 if median(values) < 100 else 0
    middle, least, most = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} {unit} ({least} to {most})"


def compare(unit: str, rounds: int, sides: dict[str, Callable[[], float]]) -> None:
    """The sides take turns, so that a change in the machine's load falls on all. Ours is first."""
    results = [[measure() for measure in sides.values()] for _ in range(rounds)]
    report(unit, dict(zip(sides, map(list, zip(*results, strict=True)), strict=True)))


def report(unit: str, sides: dict[str, list[float]]) -> None:
    ours, *theirs = columns = list(sides.values())
    ratios = ["", *(f"; ratio {median(ours) / median(values):.3f}" for values in theirs)]
    for name, values, ratio in zip(sides, columns, ratios, strict=True):
        print(f"  {name:16} {spread(values, unit)}{ratio}")
