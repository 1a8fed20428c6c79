"""The invariants that the simulator checks. A failure names the one that was violated."""

from collections.abc import Iterable
from enum import Enum


class Invariant(Enum):
    # Accounting
    USAGE_ADDS_UP = "each usage equals the sum of its live allocations"
    WITHIN_LIMITS = "no grant exceeds a limit"
    ENDS_ONCE = "an attempt moves only forward and ends once, however late or often a message comes"

    # Durability
    JOB_NEVER_LOST = "an acknowledged job is never lost"
    ONE_JOB_PER_SUBMISSION = "a repeated submission creates no second job"
    JOURNAL_IS_CURRENT = "after a commit, the journal holds all that the shim knows"
    COMMIT_BEFORE_COMMAND = "a process is started or signalled only as the journal says"

    # Processes
    STARTS_ONCE = "an attempt never starts twice"
    ONE_ATTEMPT_AT_A_TIME = "two attempts of a task never run at once"
    HELD_IN_RAY = "a process starts only on capacity that Ray holds for it, which then stays held"
    GANG_STARTS_WHOLE = "no member of a gang starts before every member has its placeholder"
    NO_NEEDLESS_STOP = "a process is never stopped for a loss that did not happen"

    # Controls
    CHANGE_NEVER_LOST = "an acknowledged update is in the journal"
    HOLDS_HOLD = "a job starts nothing while it is held, nor beyond its limit on running tasks"
    WITHIN_QUEUE_LIMITS = "no job has a priority or a time limit that its queue forbids"
    WITHIN_BUDGET = "nothing is granted from a budget that is spent"
    OFF_RULED_OUT_NODES = "no task is placed on a node that it excludes, or whose drain it outlasts"
    NO_NEEDLESS_DRAIN = "only a node that was broken is drained as bad"

    # Once the faults have stopped
    ACTORS_RECOVER = "every actor comes back, and stays up"
    WORK_FINISHES = "whatever fits starts, and every job ends"
    RIGHT_RESULTS = "a job ends as its command, its dependencies and its user's cancels decide"
    RETRIES_ONLY_FOR_FAILURES = "a task gets all its retries, and only its own failures use them"
    ACTORS_AGREE = "the shim, the core, the placeholder manager and the backend agree"
    TRACES_ARE_WHOLE = "every span of a job that was accepted has its parent"
    NOTHING_LEFT = "whatever has ended leaves no record, timer, placement group or process behind"


class Violation(Exception):
    def __init__(self, invariant: Invariant, detail: str) -> None:
        super().__init__(f"{invariant.name} ({invariant.value}): {detail}")
        self.invariant = invariant


def require_none(invariant: Invariant, problems: Iterable[str]) -> None:
    if found := list(problems):
        raise Violation(invariant, "; ".join(found))
