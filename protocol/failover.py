"""What a 503 says to a client that knows both a leader and its standbys."""

from raykorn.protocol.compat import StrEnum

ROLE_HEADER = "Raykorn-Role"


class Role(StrEnum):
    STANDBY = "standby"  # it will take over if the lease lapses
    BLOCKED_STANDBY = "blocked-standby"  # it could not, for now
    WITHOUT_JOURNAL = "without-journal"  # a leader that cannot use its journal, and may be deposed
