"""The journal, in which the shim keeps jobs, tasks, settings and usage.

`records` defines what is stored, and `journal` reads and writes it. `migrations` defines the file's
format. `prepare` creates, checks and migrates the file before any actor opens it.
"""
