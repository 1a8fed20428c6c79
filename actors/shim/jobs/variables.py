"""The variables that tell a task which one it is, and a gang's member where the others are."""

from raykorn.actors.store.records import Job, Task, TorchRank
from raykorn.protocol.resources import CPU, GPU, MILLI

Variables = dict[str, object]


def assign_ranks(job: Job, gang: list[Task]) -> None:
    """Number the members of a gang that has been placed. The first task always has rank 0."""
    by_node: dict[str, list[Task]] = {}
    for task in gang:
        by_node.setdefault(task.node, []).append(task)
    first_rank = 0
    for node_rank, members in enumerate(by_node.values()):
        devices = tuple(device for task in members for device in task.devices)
        for local_rank, task in enumerate(members):
            task.local_rank = local_rank
            if job.spec.torch:
                rank = first_rank + local_rank
                task.torch = TorchRank(rank, node_rank, len(by_node), len(members), devices)
        first_rank += len(members)


def of_task(job: Job, task: Task, traceparent: str) -> dict[str, str]:
    """The job's own variables, and ours."""
    spec = job.spec
    group, group_index = spec.locate(task.index)
    cpus, thousandths = divmod(group.resources.get(CPU, 0), MILLI)
    fixed: Variables = {
        "RAYKORN_JOB_ID": job.id,
        "RAYKORN_JOB_USER": job.user,
        "RAYKORN_TASK_INDEX": task.index,
        "RAYKORN_TASK_COUNT": spec.subset.of if spec.subset else spec.count,
        "RAYKORN_ATTEMPT": task.attempt,
        "RAYKORN_CPUS": f"{cpus}.{thousandths:03}".rstrip("0") if thousandths else cpus,
        "TRACEPARENT": traceparent,
    }
    defaults: Variables = {}  # the job's `env` overrides these
    if spec.groups:
        fixed |= {
            "RAYKORN_GROUP": group.name,
            "RAYKORN_GROUP_INDEX": group_index,
            "RAYKORN_GROUP_COUNT": group.count,
        }
    if spec.gang:
        fixed |= {
            "RANK": task.torch.rank if task.torch else task.index,
            "WORLD_SIZE": spec.count,
            "MASTER_ADDR": job.address[0],
            "MASTER_PORT": job.address[1],
        }
        launcher = _as_worker(job, task, task.torch) if task.torch else _for_torchrun(job, task)
        defaults = {"LOCAL_RANK": task.local_rank, **launcher}
    return {name: str(value) for name, value in (defaults | group.env | fixed).items()}


def _as_worker(job: Job, task: Task, place: TorchRank) -> Variables:
    """The rest of what torchrun gives a worker."""
    return {
        "LOCAL_WORLD_SIZE": place.local_count,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": place.node_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": job.spec.count,
        "TORCHELASTIC_RUN_ID": job.id,
        "TORCHELASTIC_RESTART_COUNT": task.attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": job.spec.retries,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # there is no agent, so rank 0 serves the store
        "TORCHELASTIC_ERROR_FILE": "",  # errors go to the log
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
    }


def _for_torchrun(job: Job, task: Task) -> Variables:
    """The defaults of torchrun's flags. To torchrun, each member is a node."""
    if any("--standalone" in word for word in job.spec.group(task.index).command):
        return {}  # each member would wait for the others at a rendezvous of its own
    return {
        "PET_NNODES": job.spec.count,
        "PET_NODE_RANK": task.index,
        "PET_NPROC_PER_NODE": max(job.resources(task).get(GPU, 0) // MILLI, 1),
        "PET_MASTER_ADDR": job.address[0],
        "PET_MASTER_PORT": job.address[1],
    }
