"""Real processes on Ray nodes, each backed by a placement group that shows in Ray's books."""
