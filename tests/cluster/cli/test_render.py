from raykorn.cluster.cli import render
from raykorn.protocol.views import Holder, Obstacle, WhyView


def obstacle_lines(*obstacles):
    return render.why(WhyView("job-1", "pending", "", list(obstacles))).splitlines()[1:]


def test_why_names_an_obstacles_nodes_unless_its_text_already_does():
    assert obstacle_lines(
        Obstacle("room", "1 node is full", nodes=["a"]),
        Obstacle("starting", "starting on node a", nodes=["a"]),
    ) == ["  * 1 node is full (a)", "  * starting on node a"]


def test_why_lists_the_first_holders_and_counts_the_rest():
    holders = [Holder(f"job-{number}", {"vcore": 2}) for number in range(2, 9)]
    lines = obstacle_lines(Obstacle("ahead", "9 jobs are ahead", holders, more_holders=2))
    assert lines[1:] == [*(f"      job-{n} wants 2 CPU" for n in range(2, 7)), "      and 4 more"]
