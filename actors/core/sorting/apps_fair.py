"""`application.sort.policy: fair`: the application that holds the least first."""

from raykorn.actors.core.records import App
from raykorn.actors.core.sorting.queues_fair import dominant_share


def standing(app: App) -> float:
    return dominant_share(app.used, app.queue.fair_share)
