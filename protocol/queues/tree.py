"""Reads and checks one partition's tree of queues."""

from msgspec.structs import replace

from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import (
    MAX_QUEUE_DEPTH,
    QUEUE_NAME,
    QUEUE_NAME_RULE,
    RECOVERY_QUEUE,
    ROOT,
    QueueConfig,
    Template,
)
from raykorn.protocol.queues.limits import read_limits
from raykorn.protocol.queues.schema import PartitionEntry, QueueEntry, TemplateEntry
from raykorn.protocol.queues.slips import check_zero_maximum
from raykorn.protocol.queues.values import (
    above,
    read_acl,
    read_app_count,
    read_properties,
    read_quantities,
)
from raykorn.protocol.resources import Resources, exceeding, nonzero, total
from raykorn.protocol.schema import Report
from raykorn.protocol.yamlfile import Place


class TreeReader:
    def __init__(self, report: Report, place: Place, partition: PartitionEntry) -> None:
        self._report = report
        self._place = place  # of the partition in the file
        self._partition = partition
        self._queues: dict[str, QueueConfig] = {}  # those read so far, by path
        self.places: dict[str, Place] = {}  # of the queues in the file, by path
        self.declared_parents = {ROOT}  # those with `parent: true`

    def read(self) -> dict[str, QueueConfig]:
        top = self._partition.queues
        if top is None:
            self._report.error((*self._place, "queues"), "is required")
        if top and len(top) == 1 and top[0].name.lower() == ROOT:
            root, place = top[0], (*self._place, "queues", 0)
        else:
            root, place = QueueEntry.model_construct(name=ROOT, queues=top or []), self._place
        if root.resources.max or root.resources.guaranteed:
            self._report.error((*place, "resources"), "root is the whole cluster, and takes none")
        self._visit(root, place, ROOT, [])
        return self._queues

    def _visit(
        self, entry: QueueEntry, place: Place, path: str, ancestors: list[QueueConfig]
    ) -> Resources:
        """Record a queue and those below it. Returns what the subtree is guaranteed."""
        queue = self._queues[path] = self._read_queue(entry, place, path, ancestors)
        self.places[path] = place
        chain = [*ancestors, queue]
        self._check_against_ancestors(queue, place, ancestors)
        below = total(
            self._visit(child, child_place, child_path, chain)
            for child, child_place, child_path in self._children(entry, place, path)
        )
        bounds = [
            ("its guarantee", queue.guaranteed),
            *((f"the max of {q.path}", q.max) for q in chain),
        ]
        for what, bound in bounds:
            for name in [name for name in bound if below.get(name, 0) > bound[name]]:
                cause = above(name, below[name], what, bound[name])
                self._report.error(
                    place, f"the queues below are guaranteed too much {name}: {cause}"
                )
        return queue.guaranteed if nonzero(queue.guaranteed) else below

    def _children(
        self, entry: QueueEntry, place: Place, path: str
    ) -> list[tuple[QueueEntry, Place, str]]:
        children: dict[str, tuple[QueueEntry, Place, str]] = {}
        for number, child in enumerate(entry.queues):
            here, child_path = (*place, "queues", number), f"{path}.{child.name.lower()}"
            cause = ""
            if not QUEUE_NAME.fullmatch(child.name):
                cause = f"{quote(child.name)} is not a valid name: {QUEUE_NAME_RULE}"
            elif child_path in children:
                cause = "a sibling has the same name; case does not count"
            elif child_path == RECOVERY_QUEUE:
                cause = "this name is reserved"
            elif path.count(".") >= MAX_QUEUE_DEPTH:
                cause = f"queues nest at most {MAX_QUEUE_DEPTH} deep"
            if cause:
                self._report.error((*here, "name"), cause)
            children.setdefault(child_path, (child, here, child_path))
        return list(children.values())

    def _read_queue(
        self, entry: QueueEntry, place: Place, path: str, ancestors: list[QueueConfig]
    ) -> QueueConfig:
        report = self._report
        if entry.parent:
            self.declared_parents.add(path)
        elif entry.parent is False and entry.queues:
            report.warn((*place, "parent"), "is ignored: a queue with children is a parent")
        leaf = not entry.queues and path not in self.declared_parents
        own = self._read_bounds(entry, place)
        template = None
        if entry.childtemplate:
            template = self._read_bounds(entry.childtemplate, (*place, "childtemplate"))
            if leaf:
                report.warn((*place, "childtemplate"), "has no effect without parent: true")
        queue = QueueConfig(
            path,
            leaf=leaf,
            max=own.max,
            guaranteed=own.guaranteed,
            max_apps=own.max_apps,
            properties=own.properties,
            submit_acl=read_acl(report, (*place, "submitacl"), entry.submitacl),
            admin_acl=read_acl(report, (*place, "adminacl"), entry.adminacl),
            template=None if template == Template() else template,
        )
        entries, where = entry.limits, (*place, "limits")
        if path == ROOT and self._partition.limits:
            if entries and entries != self._partition.limits:
                report.error(where, "must equal the partition's limits, which stand for root's")
            entries, where = self._partition.limits, (*self._place, "limits")
        limits = read_limits(report, where, entries, queue, ancestors)
        return replace(queue, user_limits=limits["user"], group_limits=limits["group"])

    def _read_bounds(self, entry: TemplateEntry, place: Place) -> Template:
        report, guaranteed = self._report, (*place, "resources", "guaranteed")
        bounds = Template(
            read_quantities(report, (*place, "resources", "max"), entry.resources.max),
            read_quantities(report, guaranteed, entry.resources.guaranteed),
            read_app_count(report, (*place, "maxapplications"), entry.maxapplications),
            read_properties(report, (*place, "properties"), entry.properties),
        )
        check_zero_maximum(report, (*place, "resources", "max"), bounds.max)
        # YuniKorn does not compare a template's, so there it can only be a warning.
        report_problem = report.error if isinstance(entry, QueueEntry) else report.warn
        for name in exceeding(bounds.guaranteed, bounds.max):
            cause = above(name, bounds.guaranteed[name], "the queue's max", bounds.max[name])
            report_problem((*guaranteed, name), cause)
        return bounds

    def _check_against_ancestors(
        self, queue: QueueConfig, place: Place, ancestors: list[QueueConfig]
    ) -> None:
        for name, amount in queue.max.items():
            tighter = (q for q in reversed(ancestors) if amount > q.max.get(name, amount))
            if outer := next(tighter, None):
                cause = above(name, amount, f"the max of {outer.path}", outer.max[name])
                self._report.error((*place, "resources", "max", name), cause)
        if ancestors and (most := ancestors[-1].max_apps) and not 0 < queue.max_apps <= most:
            cause = f"must be set, and at most that of {ancestors[-1].path}, {most}"
            self._report.error((*place, "maxapplications"), cause)
