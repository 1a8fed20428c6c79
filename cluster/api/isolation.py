"""What `isolation.run_as_submitter` asks of the API. Each node checks a task's user again."""

import pwd

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.records import Job
from raykorn.protocol.errors import Forbidden
from raykorn.protocol.jobs import Requester
from raykorn.protocol.launch import LaunchConfig

AS_ROOT = "a Ray program holds Ray's token, and runs as the nodes' own user and not as {user}"


async def require_account(config: LaunchConfig, user: Requester) -> None:
    if config.isolation.run_as_submitter and not user.is_admin:
        uid = await in_thread(lambda: _uid(user.user))  # a directory service may be slow
        if not uid:
            cause = f"{user.user} is root" if uid == 0 else f"there is no OS user {user.user}"
            raise Forbidden(f"{cause}, and here only an admin may run a job as the nodes' own user")


async def require_may_enter(config: LaunchConfig, caller: Requester, job: Job) -> None:
    """A session acts as the job's OS user, which is more than a queue's admin is trusted with."""
    if config.isolation.run_as_submitter and not caller.is_admin:
        if caller.user != job.user:
            raise Forbidden(f"{job.id} runs as {job.user}, so only they and admins may enter it")
        if job.is_admins:  # it may run as root, and the caller only shares its admin's name
            await require_account(config, caller)


def _uid(user: str) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return None
