"""`raykorn.runtime: learned`. `history.py` has what was learnt, and `policy.py` applies it."""
