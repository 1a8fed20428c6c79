"""The journal, in which the shim keeps jobs, tasks, settings and usage.

`records` defines what is stored, and `journal` reads and writes it. It does so through the small
interface of `database`, which `sqlite/` and `postgres/` each meet.
"""
