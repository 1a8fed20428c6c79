"""`nodesortpolicy: fair`: the emptiest node first, which spreads work out."""


def score(idleness: float) -> float:
    return -idleness
