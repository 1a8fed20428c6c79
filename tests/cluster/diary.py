"""Tasks that keep writing which attempt they are, so that an overlap shows in the lines' order."""

from itertools import groupby

from tests.support import eventually, read

# One of the two writers has left the task's process group, as torchrun's workers do.
SCRIPT = """
write='until [ -e $0.over ]; do echo $RAYKORN_ATTEMPT >>$0.$RAYKORN_TASK_INDEX; sleep 0.1; done'
echo attempt $RAYKORN_ATTEMPT
setsid sh -c "$write" {name} &
sh -c "$write" {name}
"""


class Diary:
    def __init__(self, cluster, name="diary", count=1, **options):
        self._cluster, self._name, self._count = cluster, name, count
        self.job = cluster.submit(SCRIPT.format(name=name), count=count, **options)
        self.wait_for_attempt(1)

    def lines(self, index=0):
        return [*map(int, read(self._cluster.folder / f"{self._name}.{index}").split())]

    def attempts(self, index=0):
        """In the order in which they wrote. One that overlaps another is there more than once."""
        return [attempt for attempt, _ in groupby(self.lines(index))]

    def wait_for_attempt(self, attempt):
        """Until it has written for a while, so that an earlier one would have written too."""
        indexes = range(self._count)
        eventually(lambda: all(self.lines(i).count(attempt) >= 20 for i in indexes), timeout=200)

    def wait_for_more(self):
        before = len(self.lines())
        eventually(lambda: len(self.lines()) >= before + 20)

    def finish(self, cluster=None):
        """Let it succeed. Returns the attempts of each task."""
        (self._cluster.folder / f"{self._name}.over").touch()
        (cluster or self._cluster).wait(self.job)
        return [self.attempts(index) for index in range(self._count)]
