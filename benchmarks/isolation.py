"""What fencing and isolation cost a stream of tiny commands. It needs root."""

from figures import spread
from scratch import scratch_cluster

from raykorn.cluster import Client

TASKS, RUNS = 5000, 3
NODE = "nodes: [{name: a, resources: {cpu: 16}}]"
CONFIGS = {
    "with none of them": f"ray: {{{NODE}}}",
    "fenced": f"ray: {{{NODE}, fence_after: 60s}}",
    "as another user": f"ray: {{{NODE}}}\nisolation: {{run_as_submitter: true}}",
    "in cgroups": f"ray: {{{NODE}}}\nisolation: {{cgroups: true}}",
    "both": f"ray: {{{NODE}}}\nisolation: {{run_as_submitter: true, cgroups: true}}",
}


def rate(client: Client) -> float:
    job = client.wait(client.submit(["true"], count=TASKS))
    assert job.state == "succeeded"
    return TASKS / (job.finished - job.submitted)


def main() -> None:
    for title, config in CONFIGS.items():
        with scratch_cluster(config) as raykorn:
            url = raykorn.up()["api_url"]
            client = Client(url, raykorn("token create", "nobody")["token"])
            print(f"{title:20}", spread([rate(client) for _ in range(RUNS)], "tasks/s"))


if __name__ == "__main__":
    main()
