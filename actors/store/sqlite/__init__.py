"""The journal as one SQLite file in the state folder, which is the default."""
