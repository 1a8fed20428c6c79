"""What a webhook is sent: `text` for Slack, and plain fields for other receivers."""

import html

import msgspec

from raykorn.actors.store.records import EventKind, Job
from raykorn.cluster.api.webhooks.backlog import Message
from raykorn.protocol.jobs import job_id

MAX_REASON = 1000  # characters


class Body(msgspec.Struct, kw_only=True):
    """docs/notifications.md describes the fields."""

    text: str
    # These keep Slack from making markup or links of a job's name.
    mrkdwn: bool = False
    parse: str = "none"
    unfurl_links: bool = False
    unfurl_media: bool = False

    id: str
    event: str
    at: float
    cluster: str
    job: str | None
    name: str | None
    user: str | None
    queue: str | None
    node: str | None
    reason: str
    tasks: int | None
    skipped: int


def make_body(cluster: str, message: Message, job: Job | None, skipped: int) -> Body:
    """`job` is None for a queue's or a node's event, and for a job that is no longer kept."""
    event = message.event
    name = (job.spec.name or job.app) if job else ""
    text = reason = event.text[:MAX_REASON]
    tasks = message.count if event.kind == EventKind.PREEMPTED else None
    if event.job:
        subject = job_id(event.job)
        subject += f" ({name})" if name else ""
        subject += f" of {job.user}" if job else ""
        subject += f" in {event.queue}" if event.queue else ""
        text = f"{subject} {_outcome(event.kind, message.count)}: {reason}".removesuffix(": ")
    if skipped:
        earlier = "notification was" if skipped == 1 else "notifications were"
        text += f" ({skipped:,} earlier {earlier} skipped)"
    return Body(
        text=_for_slack(text),
        id=f"{cluster}-{message.id}",
        event=event.kind,
        at=event.at,
        cluster=cluster,
        job=job_id(event.job) if event.job else None,
        name=name or None,
        user=job.user if job else None,
        queue=event.queue or None,
        node=event.node or None,
        reason=reason,
        tasks=tasks,
        skipped=skipped,
    )


def _outcome(kind: str, count: int) -> str:
    if kind == EventKind.PREEMPTED:
        return f"had {count:,} {'task' if count == 1 else 'tasks'} preempted"
    return "was cancelled" if kind == EventKind.CANCELLED else kind


def _for_slack(text: str) -> str:
    """One line, so that a name cannot forge a second message. Slack escapes only & < and >."""
    return html.escape("".join(c if c.isprintable() else " " for c in text), quote=False)
