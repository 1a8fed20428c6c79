from raykorn.cluster.cli import render


def test_why_names_an_obstacles_nodes_unless_its_kind_does_so_itself():
    obstacles = [
        {"kind": kind, "text": text, "nodes": ["a"], "holders": [], "more_holders": 0}
        for kind, text in (("room", "1 node has no room"), ("starting", "starting on node a"))
    ]
    answer = {"id": "job-1", "state": "pending", "obstacles": obstacles, "estimate": None}
    lines = render.why(answer).splitlines()
    assert lines[1:] == ["  * 1 node has no room (a)", "  * starting on node a"]
