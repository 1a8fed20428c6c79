"""Puts the ConfigMaps' queues in force, and knows what to do while it cannot.

    The ConfigMaps are      and earlier ones        so
    invalid                 were never in force     nothing is bound
    invalid                 are in force            those stay
    refused by the core     are in force            those stay, and the new ones are offered again

The core refuses only for a passing reason: a queue with applications in it would change its kind.
Pods for the new queues wait meanwhile. They go on waiting if the ConfigMaps then turn invalid,
because the queues in force would place them outside their quotas.
"""

from collections.abc import Iterable

from raykorn.actors.shim.pods.state import State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.actor_calls import ConfigProblem
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Object
from raykorn.protocol.queues.changes import changes_kind, summarize, with_draining
from raykorn.protocol.queues.load import NAMESPACE_QUEUES

RETRY_EVERY = 2.0


class Configuration:
    def __init__(self, state: State) -> None:
        self._state = state
        self.problem: ConfigProblem | None = None
        self.retry_at: float | None = None
        self._offered: k.Configured | None = None  # the latest valid one, until it is in force
        self._unanswered: dict[int, k.Configured] = {}  # by ticket
        self._last_ticket = 0

    def recover(self, settings: k.Configured | k.Misconfigured | None) -> Steps:
        """Valid queues are stored at once, so that the core's first snapshot has them."""
        stored = self._state.recorder.settings
        self._state.options = stored.config_map_options or {}
        if isinstance(settings, k.Configured):
            if not changes_kind(settings.config, self._queues_in_use()):
                self._store(settings)
        elif settings and stored.config_map_options is None:
            # A release that stored no options had a ConfigMap in force if its text is no other's.
            self._state.is_configured = stored.text not in (NAMESPACE_QUEUES, stored.file_text)
        if settings:
            yield from self.apply(settings)

    def apply(self, settings: k.Configured | k.Misconfigured) -> Steps:
        state, self.retry_at = self._state, None
        if isinstance(settings, k.Misconfigured):
            self._offered = None
            self._report(settings.source, settings.error)
            yield from self._reconsider_held_apps()
            return
        state.options, self._offered = settings.options, settings
        if not state.is_configured:
            self._store(settings)
        self._offer(settings)
        in_force = {(one.path, one.leaf) for one in state.recorder.settings.config.queues}
        new = {one.path for one in settings.config.queues if (one.path, one.leaf) not in in_force}
        yield from self._await_queues(new)

    def answered(self, answer: m.Reloaded) -> Steps:
        settings = self._unanswered.pop(answer.ticket)
        if not answer.error:
            self._store(settings)
        if settings is not self._offered:
            # If only invalid ones came after it, it is the last valid one, and is now in force.
            if not (answer.error or self._offered or self._unanswered):
                yield from self._await_queues(set())
            return
        if answer.error:
            self.retry_at = self._state.now + RETRY_EVERY
            self._report(settings.source, f"{answer.error}; it is applied once they have ended")
        else:
            self._offered, self.problem = None, None
            yield from self._await_queues(set())

    def retry_if_due(self) -> None:
        if self._offered and self.retry_at is not None and self.retry_at <= self._state.now:
            self.retry_at = None
            self._offer(self._offered)

    def unanswered(self) -> Iterable[m.Reload]:
        return (m.Reload(ticket, one.config) for ticket, one in self._unanswered.items())

    def _offer(self, settings: k.Configured) -> None:
        self._last_ticket += 1
        self._unanswered[self._last_ticket] = settings
        self._state.core.send(m.Reload(self._last_ticket, settings.config))

    def _await_queues(self, paths: set[str]) -> Steps:
        recorder = self._state.recorder
        if paths != recorder.settings.awaited_queues:
            recorder.settings.awaited_queues, recorder.settings_changed = paths, True
        yield from self._reconsider_held_apps()

    def _reconsider_held_apps(self) -> Steps:
        """Each goes to the core, or is held again with the reason that applies now."""
        state = self._state
        held, state.held_apps = state.held_apps, {}
        for app in held:
            yield from state.mark_dirty(app)

    def _report(self, source: Object | None, error: str) -> None:
        state = self._state
        effect = "the queues in force are the earlier ones"
        if not state.is_configured:
            effect = "nothing is bound until the configuration is valid"
        problem = ConfigProblem(f"{effect}: {error}", stops_scheduling=not state.is_configured)
        if source and problem != self.problem:
            state.commands.append(k.RecordEvent(source, "InvalidConfig", problem.text, warns=True))
        self.problem = problem
        state.config_error = problem.text

    def _store(self, settings: k.Configured) -> None:
        state, recorder = self._state, self._state.recorder
        stored, old = recorder.settings, recorder.settings.config
        stored.config = with_draining(settings.config, old, self._queues_in_use())
        recorder.budgets.configure(stored.config)
        if changes := summarize(old, stored.config):  # Kubernetes' own audit log has the user
            recorder.log_admin("kubernetes", "config apply", "", "; ".join(changes))
        stored.text, stored.config_map_options = settings.text, settings.options
        recorder.settings_changed = state.is_configured = True

    def _queues_in_use(self) -> set[str]:
        live = (app.job for app in self._state.apps.values() if app.job)
        return {job.queue for job in (*live, *self._state.recorder.unmatched_jobs()) if job.queue}
