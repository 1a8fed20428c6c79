"""`application.sort.policy: fifo`: the oldest application first."""

from raykorn.actors.core.model.records import App


def standing(app: App) -> float:
    return app.serial
