"""Decides which queues an `up` starts with: the file's, or those last applied."""

import time
from pathlib import Path

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import AdminEntry, Changes, Settings
from raykorn.cluster.statedir import own_name
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.messages import SHIM
from raykorn.protocol.queues.changes import summarize, with_draining
from raykorn.protocol.queues.load import NAMESPACE_QUEUES, RECOMMENDED, load_queues
from raykorn.protocol.yamlfile import read_text


def read_queues(config: LaunchConfig) -> tuple[Settings, list[str]]:
    """What the configuration asks for, and its warnings."""
    if not config.queues:
        text = NAMESPACE_QUEUES if config.backend == "kubernetes" else read_text(RECOMMENDED)
        return Settings(load_queues(text, "open queues").partition("default"), text), []
    text = read_text(Path(config.queues))
    queues = load_queues(text, config.queues)
    return Settings(queues.partition(config.partition), text, file_text=text), queues.warnings


def store_queues(journal: Journal, wanted: Settings, is_standby: bool = False) -> list[str]:
    """The latest change wins, whether an edit of the file or a `config apply`. Returns warnings.

    A standby read its file long ago, so it goes on with its leader's queues.
    """
    changes = Changes(settings=wanted)
    if stored := journal.settings():
        if is_standby:
            return []
        if not wanted.file_text:
            same = stored.text == wanted.text or wanted.text == NAMESPACE_QUEUES
            return [] if same else ["no queues were given, so those last applied stay in force"]
        if (stored.file_text, stored.config.name) == (wanted.file_text, wanted.config.name):
            same = stored.text == wanted.text
            warning = "`config apply` is newer than the queues file, and stays in force"
            return [] if same else [warning]
        wanted.config = with_draining(wanted.config, stored.config, journal.queues_in_use())
        wanted.drained, wanted.drains = stored.drained, stored.drains
        wanted.spent_budgets = stored.spent_budgets
        # An edit that `config apply` has already applied is in the log, and changes nothing now.
        if (stored.text, stored.config.name) != (wanted.text, wanted.config.name):
            summary = "; ".join(summarize(stored.config, wanted.config)) or "no queue changed"
            text = f"by `up`, from the queues file: {summary}"
            changes.admin_log.append(AdminEntry(time.time(), own_name(), "config apply", "", text))
    journal.commit(journal.next_epoch(SHIM), changes)
    return []
