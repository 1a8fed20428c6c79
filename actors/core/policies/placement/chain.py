"""Runs a partition's rules in order, until one gives a queue that the user may use."""

from difflib import get_close_matches

from raykorn.actors.core.model.queues import Queue, QueueTree
from raykorn.actors.core.policies.placement import RULES
from raykorn.actors.core.policies.placement.filters import applies
from raykorn.protocol.errors import quote
from raykorn.protocol.messages import AddApp
from raykorn.protocol.queues.config import (
    DEFAULT_QUEUE,
    MAX_QUEUE_DEPTH,
    QUEUE_NAME,
    QUEUE_NAME_RULE,
    RECOVERY_QUEUE,
    ROOT,
    Rule,
)

DEFAULT_RULES = [Rule("provided")]
QUEUES_SUGGESTED = 8
MAX_SHOWN_ACL = 200  # characters
MAX_COMPARED_QUEUES, MAX_COMPARED_LENGTH = 1000, 100  # these bound the search for a misspelling


class Refusal(Exception):
    """The application is rejected, and no further rule is tried."""


class RuleChain:
    """Chooses the queue of one application."""

    def __init__(self, tree: QueueTree, app: AddApp, groups: list[str]) -> None:
        self._tree = tree
        self._app = app
        self._groups = groups
        self.misses: dict[str, None] = {}  # why each proposed queue was passed over, in order
        self.by_default = False  # no rule gave a usable queue, so root.default was tried

    def choose(self, rules: list[Rule]) -> str:
        """The path of a leaf that exists or can be created."""
        for rule in rules or DEFAULT_RULES:
            if (path := self._apply(rule)) and self._usable(path):
                return path
        if self._app.force:
            return RECOVERY_QUEUE
        self.by_default = True
        if DEFAULT_QUEUE in self._tree.by_path and self._usable(DEFAULT_QUEUE):
            return DEFAULT_QUEUE
        raise self.refusal()

    def refusal(self) -> Refusal:
        named = "no placement rule matched" if self._app.queue else "no queue was named"
        open_to_user = [
            leaf.path
            for leaf in self._tree.root.leaves()
            if not leaf.draining
            and leaf.path != RECOVERY_QUEUE
            and leaf.admits(self._app.user, self._groups)
        ]
        said = "; ".join(self.misses) or named
        if not self._app.queue and len(open_to_user) == 1:
            return Refusal(
                f"{said} (you can submit only to {open_to_user[0]}; name it as the queue)"
            )
        if meant := _closest(self._app.queue, open_to_user):
            said += f"; did you mean {meant}?"
        choices = ", ".join(open_to_user[:QUEUES_SUGGESTED])
        if len(open_to_user) > QUEUES_SUGGESTED:
            choices += ", ..."
        hint = f" (you can submit to {choices})" if choices else ""
        return Refusal(said + hint)

    def _apply(self, rule: Rule) -> str:
        """The path that the rule gives, or "" if it gives none."""
        name = RULES[rule.name](self._app, rule.value)
        if not name or not applies(rule.filter, self._app.user, self._groups):
            return ""
        if not all(QUEUE_NAME.fullmatch(part) for part in name.split(".")):
            raise Refusal(f"{quote(name)} cannot be a queue: {QUEUE_NAME_RULE}")
        path = name
        if not (name.startswith(f"{ROOT}.") or (name == ROOT and rule.name == "fixed")):
            if not (parent := self._apply(rule.parent) if rule.parent else ROOT):
                return ""
            if parent in self._tree.by_path and self._tree.by_path[parent].leaf:
                raise Refusal(f"a parent rule gave {parent}, which is a leaf")
            path = f"{parent}.{name}"
        if path.count(".") > MAX_QUEUE_DEPTH:
            raise Refusal(f"queues nest at most {MAX_QUEUE_DEPTH} deep")
        if path not in self._tree.by_path and not rule.create:
            dotted = rule.name == "provided" and name != self._app.queue.lower() and path != name
            hint = " (a path must begin with root.)" if dotted else ""
            hint = " (root itself takes no jobs)" if name == ROOT else hint
            self.misses[f"queue {path} does not exist{hint}"] = None
            return ""
        return path

    def _usable(self, path: str) -> bool:
        """Whether the user may submit to the queue. If not, the reason goes into `misses`."""
        queue = self._tree.nearest(path)
        exists = queue.path == path
        if f"{path}.".startswith(f"{RECOVERY_QUEUE}."):
            miss = f"{RECOVERY_QUEUE} takes no submissions"
        elif exists and not queue.leaf:
            miss = f"queue {path} is a parent, and jobs go in leaves"
        elif not queue.admits(self._app.user, self._groups):
            miss = f"no submitacl lets user {self._app.user} into queue {path}"
            miss += _group_named_as_user(queue, self._groups)
        elif not exists and (queue.leaf or queue.draining):
            kind = "leaf" if queue.leaf else "draining queue"
            raise Refusal(f"queue {path} cannot be created below the {kind} {queue.path}")
        elif queue.draining:
            miss = f"queue {path} was removed from the configuration, and is draining"
        else:
            return True
        self.misses[miss] = None
        return False


def _group_named_as_user(queue: Queue, groups: list[str]) -> str:
    """A hint if an ACL on the queue or above it has one of these groups before its space."""
    for each in queue.chain:
        config = each.config
        for key, acl in (("submitacl", config.submit_acl), ("adminacl", config.admin_acl)):
            if group := next((name for name in groups if name in acl.users), None):
                users = ",".join(name for name in acl.users if name != group)
                spelling = f"{users} {','.join([*acl.groups, group])}"
                if len(spelling) > MAX_SHOWN_ACL:
                    spelling = f"... {group},..."
                return (
                    f" (the {key} of {each.path} names the group {group} as a user;"
                    f' groups follow a space, as in {key}: "{spelling}")'
                )
    return ""


def _closest(asked: str, paths: list[str]) -> str:
    """The path that a misspelt or shortened name most likely stands for, if any."""
    prefix = f"{ROOT}."
    name = asked.lower().removeprefix(prefix)[:MAX_COMPARED_LENGTH]
    spellings = {
        spelling: path
        for path in paths[:MAX_COMPARED_QUEUES]
        for spelling in (path.rpartition(".")[2], path.removeprefix(prefix))
    }
    found = get_close_matches(name, spellings, n=1, cutoff=0.5 if len(name) < 4 else 0.7)
    return spellings[found[0]] if found and spellings[found[0]] != asked.lower() else ""
