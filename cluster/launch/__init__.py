"""`up` and `down`: Ray, the keeping of the four actors, and the clearing of what is left."""
