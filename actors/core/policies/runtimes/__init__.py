"""`raykorn.runtime: learned`. `history.py` has what was learned, and `policy.py` applies it."""
