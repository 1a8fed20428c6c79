"""The maxima and limits that a line is up against."""

from collections.abc import Collection, Iterator

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.records import App
from raykorn.actors.core.queries.explain.words import obstacle
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.resources import show, show_amount
from raykorn.protocol.views import Obstacle


def obstacles(line: Line, apps: Collection[App]) -> Iterator[Obstacle]:
    """Holders are looked for among `apps`."""
    for quota in line.limits:
        if not quota.blocks(line.shape, line.needs_slot):
            continue
        charged = [app for app in apps if app.has_slot and quota in app.limits]
        if line.needs_slot and quota.has_no_slot():
            text = f"{quota.title} runs {quota.running} of at most {quota.max_apps} jobs"
            yield obstacle("job-limit", text, ((app.id, app.used) for app in charged))
        for name, amount in line.shape.items:
            if quota.lacks(Shape({name: amount})):
                most, needed = quota.max[name], show_amount(name, amount)
                level = f"{show_amount(name, quota.used[name])} of {show({name: most})}"
                holders = sorted((a for a in charged if a.used[name]), key=lambda a: -a.used[name])
                yield obstacle(
                    "quota" if amount <= most else "too-large",
                    f"{quota.title} is at {level}, and this needs {needed}",
                    ((app.id, {name: app.used[name]}) for app in holders),
                )
