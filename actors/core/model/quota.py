"""A bound on resources and on running applications: a queue's, a user's or a group's."""

from collections import defaultdict

from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.protocol.resources import Resources


class Quota:
    __slots__ = ("title", "max", "max_apps", "used", "running_apps", "total_apps")

    def __init__(self, title: str, maximum: Resources, max_apps: int) -> None:
        self.title = title  # how messages name it, such as "user ines in queue root.ml"
        self.max = maximum  # a resource that is not listed is unlimited
        self.max_apps = max_apps  # `maxapplications`; zero means any number

        # Usage, which only the ledger changes.
        self.used: Resources = defaultdict(int)
        self.running_apps = 0  # the applications that count against `max_apps`
        self.total_apps = 0  # all that are charged here, running or not

    def lacks(self, shape: Shape) -> str | None:
        """The first resource that the shape would take over the maximum, if any."""
        maximum, used = self.max, self.used
        for name, amount in shape.items:
            if name in maximum and used[name] + amount > maximum[name]:
                return name
        return None

    def has_room_for(self, amounts: Amounts) -> bool:
        maximum, used = self.max, self.used
        for name, amount in amounts:
            if name in maximum and used[name] + amount > maximum[name]:
                return False
        return True

    def is_at_max_apps(self) -> bool:
        return 0 < self.max_apps <= self.running_apps

    def blocks(self, shape: Shape, starts_app: bool) -> bool:
        """`starts_app` says that the grant would add one to the running applications."""
        return (starts_app and self.is_at_max_apps()) or self.lacks(shape) is not None
