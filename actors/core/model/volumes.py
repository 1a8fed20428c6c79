"""A node's limits on volumes, and how much of each is in use."""

from collections import Counter

from raykorn.protocol.filters import VolumeUse


class NodeVolumes:
    __slots__ = ("limits", "_in_use", "_sharers")

    def __init__(self) -> None:
        self.limits: dict[str, int] = {}  # by pool; the shim sets them
        self._in_use: dict[str, int] = {}  # how many different volumes, by pool
        self._sharers: dict[VolumeUse, int] = {}  # how many pods use each named volume

    def count(self, uses: tuple[VolumeUse, ...], sign: int) -> None:
        """A pod with these volumes has arrived (+1), or has left (-1)."""
        for use in uses:
            if use.name:
                before = self._sharers.pop(use, 0)
                if after := before + sign:
                    self._sharers[use] = after
                if before and after:
                    continue
            if in_use := self._in_use.pop(use.pool, 0) + sign:
                self._in_use[use.pool] = in_use

    def exceeded_by(self, uses: tuple[VolumeUse, ...]) -> list[str]:
        """The pools whose limits a pod with these volumes would pass."""
        if not self.limits:
            return []
        added = Counter(u.pool for u in uses if u.pool in self.limits and u not in self._sharers)
        return [
            pool
            for pool, count in added.items()
            if self._in_use.get(pool, 0) + count > self.limits[pool]
        ]
