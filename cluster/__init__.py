"""The outside world: the launcher, the backends, the API and the command line.

The offered Python surface is what `__all__` lists. Every other module is internal.
"""

__all__: list[str] = []
