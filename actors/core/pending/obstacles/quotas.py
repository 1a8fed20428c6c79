"""The maxima and limits that block a class."""

from collections.abc import Collection, Iterator

from raykorn.actors.core.model.records import App
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.obstacles.builder import obstacle
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.protocol.resources import show, show_amount
from raykorn.protocol.views import NEVER, Obstacle


def quota_obstacles(ask_class: EquivalenceClass, apps: Collection[App]) -> Iterator[Obstacle]:
    """Those of `apps` that use a quota are listed as its holders."""
    for quota in ask_class.blocking_quotas():
        charged = [app for app in apps if app.counts_as_running and quota in app.limits]
        if ask_class.starts_app and quota.is_at_max_apps():
            text = f"{quota.title} runs {quota.running_apps} of at most {quota.max_apps} jobs"
            yield obstacle("job-limit", text, ((app.id, app.used) for app in charged))
        for name, amount in ask_class.shape.items:
            if quota.lacks(Shape({name: amount})):
                maximum, needed = quota.max[name], show_amount(name, amount)
                level = f"{show_amount(name, quota.used[name])} of {show({name: maximum})}"
                holders = sorted((a for a in charged if a.used[name]), key=lambda a: -a.used[name])
                text = f"{quota.title} is at {level}, and this needs {needed}"
                yield obstacle(
                    "quota" if amount <= maximum else "too-large",
                    text if amount <= maximum else NEVER + text,
                    ((app.id, {name: app.used[name]}) for app in holders),
                )
