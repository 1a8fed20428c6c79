"""`up` and `down`: the supervisor, the local Ray cluster, and the clearing of what is left."""
