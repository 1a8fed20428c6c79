"""`application.sort.policy: fair`: the application that holds the least first."""

from raykorn.actors.core.model.records import App


def standing(app: App) -> list[float]:
    """Its shares of the leaf's guarantee, largest first. With no guarantee, the bare amounts."""
    guaranteed = app.queue.guaranteed
    shares = (amount / (guaranteed.get(name) or 1) for name, amount in app.used.items() if amount)
    return sorted(shares, reverse=True)
