"""Predicts how long an application's tasks will run, for ordering, backfill and estimates.

An application has one prediction for all its tasks. Until one of them has succeeded, it comes from
the user's earlier jobs, and from then on from its own tasks. The shim reports a run time only when
the task has ended, and nothing here ever stops a task.

Ordering and estimates use the prediction. Backfill uses the *planned* run time, which is the
prediction with a margin. Neither is ever more than the time limit.
"""

from collections import OrderedDict
from dataclasses import dataclass
from math import ceil, exp, inf, log, log2

from typing_extensions import Self

from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.actors.core.policies.runtimes.history import SHORTEST, RuntimeHistory, traits_of
from raykorn.protocol.messages import Message, RuntimeCheckpoint

MARGIN = 2.0  # a job is planned to take this many times its prediction
ORDERED_AS = 3600.0  # seconds, for a job that has no time limit and no prediction
# Planned run times are rounded up to this many values for each doubling. Like jobs then share an
# equivalence class, and a small change in a prediction moves nothing.
STEPS_PER_DOUBLING = 2
# So many of a user's live applications are predicted again, in turn, when one of theirs finishes.
# A sweep that was submitted all at once then learns from its first jobs, at a bounded cost.
REVISED_PER_FINISH = 16
FEW_REQUESTS = 64  # a job with no more tasks than this may be walked at any revision


@dataclass(slots=True)
class Prediction:
    shape: Shape  # of the application's first task
    max_runtime: float
    runtime: float | None = None  # None while no job like it has finished
    planned: float = inf  # before the time limit is applied
    succeeded: int = 0  # how many of its own tasks have
    sum_of_logs: float = 0.0  # of their run times


class LearnedRuntimes(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._history = RuntimeHistory()
        # For each application of a queue with the property, from its first request on.
        self._predictions: dict[App, Prediction] = {}
        self._to_revise: dict[str, OrderedDict[App, None]] = {}  # the same by user, the next first

    # What ordering, backfill and estimates ask

    def planned_runtime(self, app: App, max_runtime: float) -> float:
        prediction = self._predictions.get(app)
        return min(prediction.planned, max_runtime) if prediction else max_runtime

    def runtime_for_ordering(self, app: App, max_runtime: float) -> float:
        """The rounded prediction, so that it changes only when the planned run time does."""
        if (prediction := self._predictions.get(app)) is None:
            return max_runtime
        runtime = min(prediction.planned / MARGIN, max_runtime)
        return ORDERED_AS if runtime == inf else runtime

    def planned_end(self, allocation: Request) -> float:
        """Its time limit takes the place of a planned run time that it has outlived."""
        if allocation.granted and (prediction := self._predictions.get(allocation.app)):
            end = allocation.since + prediction.planned
            if self.state.now < end < allocation.ends_by:
                return end
        return allocation.ends_by

    def predicted_end(self, allocation: Request, now: float) -> float:
        """For estimates. One that has outlived its prediction is taken to last twice its age."""
        prediction = self._predictions.get(allocation.app)
        if prediction is None or prediction.runtime is None:
            return allocation.ends_by
        age = now - allocation.since
        runtime = prediction.runtime if age < prediction.runtime else 2 * age
        return min(allocation.since + runtime, allocation.ends_by)

    # Events

    def on_request_added(self, request: Request) -> None:
        if request.app.queue.properties.learns_runtimes and request.app not in self._predictions:
            self._begin(request)

    def on_time_limit_changed(self, request: Request) -> None:
        prediction = self._predictions.get(request.app)
        if prediction and prediction.max_runtime != request.max_runtime:
            prediction.max_runtime = request.max_runtime
            self._revise(request.app)

    def on_app_opened(self, app: App) -> None:
        """A reload, or a move to another queue, may have set or removed the property."""
        if not app.queue.properties.learns_runtimes:
            self._forget(app)
        elif app.requests and app not in self._predictions:
            self._begin(next(iter(app.requests.values())))

    def on_task_succeeded(self, request: Request, runtime: float) -> None:
        if prediction := self._predictions.get(request.app):
            prediction.succeeded += 1
            prediction.sum_of_logs += log(max(runtime, SHORTEST))
            if prediction.succeeded.bit_count() == 1:  # each time that the evidence has doubled
                self._revise(request.app)

    def on_app_removed(self, app: App) -> None:
        """An array counts as one job, so that it does not displace all else that its user ran."""
        prediction = self._forget(app)
        if prediction and prediction.succeeded:
            traits = traits_of(app.programs, prediction.shape, prediction.max_runtime)
            self._history.learn(app.user, traits, _mean_runtime(prediction), self.state.now)
            self.has_unsaved_state = True
            others = self._to_revise.get(app.user, OrderedDict())
            for _ in range(min(len(others), REVISED_PER_FINISH)):
                others.move_to_end(other := next(iter(others)))
                if not self._predictions[other].succeeded:  # after that, other jobs do not count
                    self._revise(other)

    # Predicting

    def _begin(self, first: Request) -> None:
        app = first.app
        self._predictions[app] = Prediction(first.shape, first.max_runtime)
        self._to_revise.setdefault(app.user, OrderedDict())[app] = None
        self._predict(app)

    def _forget(self, app: App) -> Prediction | None:
        if prediction := self._predictions.pop(app, None):
            del self._to_revise[app.user][app]
            if not self._to_revise[app.user]:
                del self._to_revise[app.user]
        return prediction

    def _revise(self, app: App) -> None:
        before, prediction = self._predictions[app].planned, self._predict(app)
        if prediction.planned == before:
            return
        self.backlog.planned_runtime_changed(app)
        # A walk of a large job's tasks is affordable only as rarely as its own successes cause one.
        if prediction.succeeded or len(app.requests) <= FEW_REQUESTS:
            for request in app.requests.values():
                if request.granted:
                    self.state.ledger.note_change(request)

    def _predict(self, app: App) -> Prediction:
        prediction = self._predictions[app]
        if prediction.succeeded:
            prediction.runtime = _mean_runtime(prediction)
        else:
            traits = traits_of(app.programs, prediction.shape, prediction.max_runtime)
            prediction.runtime = self._history.predict(app.user, traits)
        runtime = prediction.runtime
        prediction.planned = inf if runtime is None else MARGIN * _rounded_up(runtime)
        return prediction

    # Saving

    def save(self, now: float) -> list[Message]:
        unsaved, self._history.unsaved = self._history.unsaved, {}
        self.has_unsaved_state = False
        self.state.work += sum(len(checkpoint.averages) for checkpoint in unsaved.values())
        return list(unsaved.values())

    def restore(self, message: Message) -> None:
        if isinstance(message, RuntimeCheckpoint):
            self._history.restore(message)

    def copy_from(self, original: Self) -> None:
        """The history can be shared, since no task succeeds in an estimate."""
        self._history = original._history
        for app, prediction in self._predictions.items():
            same_app = original.state.apps.get(app.id)
            if same_app and (known := original._predictions.get(same_app)):
                prediction.runtime, prediction.planned = known.runtime, known.planned
            else:
                self._predict(app)
            self.backlog.planned_runtime_changed(app)


def _mean_runtime(prediction: Prediction) -> float:
    return exp(prediction.sum_of_logs / prediction.succeeded)


def _rounded_up(seconds: float) -> float:
    return float(2 ** (ceil(STEPS_PER_DOUBLING * log2(seconds)) / STEPS_PER_DOUBLING))
