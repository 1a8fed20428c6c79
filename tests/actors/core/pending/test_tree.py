"""The backlog's B-tree, against a sorted list."""

from operator import le
from random import Random

import pytest

from raykorn.actors.core.pending import needs, tree


def check(block):
    """Returns the members below the block, having checked that its summaries cover them."""
    assert all(part.above is block for part in block.members)
    members = [m for part in block.members for m in check(part)] if block.height else block.members
    for member in members:
        ((kind, (need,)),) = member.minima.items()
        assert any(all(map(le, least, need)) for least in block.minima[kind])
    assert block.precedence == min((member.precedence for member in members), default=())
    assert all(len(kept) <= needs.MAX_NEEDS for kept in block.minima.values())
    return members


@pytest.mark.parametrize("seed", range(3))
def test_it_stays_sorted_and_no_ask_needs_less_than_the_minima_above_it(monkeypatch, seed):
    monkeypatch.setattr(tree, "MAX_MEMBERS", 3)
    monkeypatch.setattr(needs, "MAX_NEEDS", 2)
    random, branch, members, tallest = Random(seed), tree.Branch(), [], 0
    for step in range(400):
        if members and random.random() < (0.2 if step < 200 else 0.7):
            branch.remove(members.pop(random.randrange(len(members))))
        elif members and random.random() < 0.4:
            branch.put(random.choice(members), (random.random(),))
        else:
            members.append(new := tree.Part())
            new.minima = {random.choice("ab"): [(random.randint(1, 50), random.randint(1, 50))]}
            new.precedence = (random.randrange(20),)
            branch.put(new, (random.random(),))
            new.spread_minima()
        if members:
            random.choice(members).above.tighten()
        assert check(branch) == list(branch) == sorted(members, key=lambda member: member.key)
        tallest = max(tallest, branch.height)
    assert tallest >= 3
