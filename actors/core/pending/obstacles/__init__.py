"""Puts into words what keeps a class waiting, by asking the very checks that keep it waiting."""
