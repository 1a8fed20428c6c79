"""What is remembered of one application: its states, its peak usage and its placeholders."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from raykorn.actors.core.model.records import App, Request
from raykorn.protocol import messages as m
from raykorn.protocol.resources import Resources


@dataclass
class AppHistory:
    request: m.AddApp  # as it was submitted
    queue: str  # the one that it was placed in; until then, the one that it named
    states: list[tuple[float, str]]  # each with the time at which it began
    rejection: str = ""  # the reason, if it was rejected
    peak: Resources = field(default_factory=dict)  # the most that it held before any release
    placeholders: dict[str, m.PlaceholderCounts] = field(default_factory=dict)  # by task group

    @classmethod
    def of(cls, request: m.AddApp, now: float) -> "AppHistory":
        """It goes on from what the shim knows of the application's past."""
        submitted = now if request.since is None else request.since
        history = cls(request, request.queue, [(submitted, m.AppState.NEW)])
        history.peak = dict(request.peak)
        history.placeholders = {one.group: replace(one) for one in request.placeholders}
        return history

    def note_usage(self, app: App) -> None:
        """Usage peaks just before it falls, so call this before a release and before a report."""
        peak = self.peak
        for name, amount in app.used.items():
            if amount > peak.get(name, 0):
                peak[name] = amount

    def note_placeholder(self, ask: m.Ask) -> None:
        """A task group that was not declared has as many placeholders as are asked for."""
        if not any(one.group == ask.task_group for one in self.request.placeholders):
            new = m.PlaceholderCounts(ask.task_group, ask.resources, 0)
            self.placeholders.setdefault(ask.task_group, new).count += 1

    def note_eviction(self, placeholder: Request, cause: m.Cause) -> None:
        counts = self.placeholders.get(placeholder.task_group)
        if counts and counts.replaced + counts.timed_out < counts.count:
            counts.replaced += cause is m.Cause.REPLACED
            counts.timed_out += cause is m.Cause.TIMEOUT

    def note_timeout(self) -> None:
        """It ends every placeholder that has not been replaced, whether or not it was placed."""
        for counts in self.placeholders.values():
            counts.timed_out = counts.count - counts.replaced
