"""`nodesortpolicy: binpacking`: the fullest node first, which keeps others empty."""


def score(idleness: float) -> float:
    return idleness
