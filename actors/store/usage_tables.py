"""The journal's two tables of usage. `usage.py` says what their rows mean."""

from collections.abc import Iterable, Sequence

from raykorn.actors.store.database import Database
from raykorn.actors.store.records import Use
from raykorn.actors.store.tables import USAGE, USAGE_TOTALS, USER, json_list
from raykorn.actors.store.usage import END_OF_TIME, TOTALLED, Step, periods_covering, steps
from raykorn.protocol.resources import CPU, GPU

_CPUS_AND_GPUS = f"resource IN ('{CPU}', '{GPU}')"


class UsageTables:
    _db: Database

    def usage(self, since: int, until: int) -> list[Step]:
        """The steps before minute `until`, merged as far as a period from `since` allows."""
        return self._merged_steps([*periods_covering(0, since), *periods_covering(since, until)])

    def usage_from(self, minute: int) -> list[Step]:
        """The steps of CPUs and GPUs from then on, merged over time and over users."""
        return self._merged_steps(periods_covering(minute, END_OF_TIME), "''", _CPUS_AND_GPUS)

    def steps_of(self, queues: Iterable[str], minute: int, length: int) -> list[Step]:
        """These queues' steps of CPUs and GPUs from then on, by periods of so many minutes."""
        # Joining the name to nothing keeps the planner from searching the index for each queue.
        rows = self._db.rows(
            f"""SELECT minute, queue, '', resource, sum(rise), sum(lateness)
                FROM {_usage_by(length)} minute >= ? AND {_CPUS_AND_GPUS}
                AND queue || '' IN ({self._db.sql.texts}) GROUP BY minute, queue, resource""",
            minute,
            json_list(queues),
        )
        return [Step(*row) for row in rows]

    def _add_usage(self, uses: Sequence[Use]) -> None:
        new = list(steps(uses))
        totals: dict[tuple[object, ...], tuple[float, float]] = {}
        for length in TOTALLED:
            for *key, rise, lateness in (step.in_period(length) for step in new):
                sums = totals.get((length, *key), (0.0, 0.0))
                totals[(length, *key)] = (sums[0] + rise, sums[1] + lateness)
        self._db.put(USAGE, new)
        self._db.put(USAGE_TOTALS, [key + sums for key, sums in totals.items()])

    def _merged_steps(
        self, periods: Iterable[tuple[int, int, int]], user: str = USER, only: str = "TRUE"
    ) -> list[Step]:
        found = []
        for length, first, stop in periods:
            rows = self._db.rows(
                f"""SELECT queue, {user}, resource,
                    sum(rise), sum(lateness + rise * 60 * (minute - ?))
                    FROM {_usage_by(length)} minute >= ? AND minute < ? AND {only}
                    GROUP BY 1, 2, 3""",
                *(first, first, stop),
            )
            found += [Step(first, *row) for row in rows]
        return found


def _usage_by(length: int) -> str:
    """The table with periods of so many minutes, and the start of a WHERE clause."""
    return "usage WHERE" if length == 1 else f"usage_totals WHERE length = {length} AND"
