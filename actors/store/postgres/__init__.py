"""The journal in PostgreSQL, where it has all that a successor on another machine needs.

`connections` bounds every wait, and `database` runs the journal's queries over them. `schema` has
the tables, `lease` says who leads, and `uploads` keeps users' files.
"""
