"""Holds a task's next attempt back while its last one may still run, on a node that was lost.

A node that is only cut off looks just like a dead one. So the lost attempt ends and gives up its
allocation, but the next stays `delayed` until the backend says `Fenced`. The backend does the
timing, as it has a monotonic clock. A new shim asks again, and so waits the whole time again.
"""

from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import LostNode, Task
from raykorn.protocol import backend as b

Key = tuple[str, float]  # a node's generation, and the `fence_after` of its attempts


class Fencing:
    def __init__(self, state: State) -> None:
        self._state = state
        self.waiting: dict[Key, dict[Task, None]] = {}  # the lone tasks and gangs' first members
        self._left: dict[Task, int] = {}  # for how many nodes each of those still waits

    def note_end(self, task: Task) -> None:
        """An attempt that may have had a process has ended. Its node may have reported its exit."""
        own, *others = task.bundles
        doubtful = [own] if task.exit_code is None and not self._state.is_up(own) else []
        # A Ray program's other nodes report nothing, and may be cut off without our knowing yet.
        if task.fence_after:
            doubtful += (bundle for bundle in others if bundle.generation != own.generation)
        lost = (LostNode(one.node, one.generation, task.fence_after) for one in doubtful)
        task.unfenced = list(dict.fromkeys(lost))

    def wait(self, task: Task) -> None:
        self._left[task] = len(task.unfenced)
        for lost in task.unfenced:
            if (key := (lost.generation, lost.fence_after)) not in self.waiting:
                self._state.commands.append(b.Fence(lost.node, *key))
            self.waiting.setdefault(key, {})[task] = None

    def fenced(self, event: b.Fenced) -> list[Task]:
        """Returns those that have nothing more to wait for."""
        tasks = self.waiting.pop((event.generation, event.after), {})
        for task in tasks:
            self._left[task] -= 1
        free = [task for task in tasks if not self._left[task]]
        for task in free:
            del self._left[task]
        return free

    def forget(self, task: Task) -> None:
        if self._left.pop(task, None):
            for lost in task.unfenced:
                self.waiting.get((lost.generation, lost.fence_after), {}).pop(task, None)
