"""Reserves a nested group's bundles, with idle actors that hold their resources in the grant."""

import asyncio
from collections import defaultdict
from typing import Any, NamedTuple

import ray

from . import private
from .bundles import add
from .grant import Amounts, InGrant


class Holder:
    def devices(self) -> private.Devices:
        return private.own_devices()


class Holding(NamedTuple):
    actor: Any  # Ray's handle of a `Holder`
    bundles: list[int]  # the group's bundles that it holds


_holder_class = ray.remote(Holder)


def start_holders(needs: list[Amounts], assignment: list[int]) -> list[Holding]:
    """Bundles in the same one of the grant's share a holder, since each holder is a process.

    One with a fraction of a device has its own, so that Ray chooses the device for it alone.
    """
    sharing: dict[tuple[int, int | None], list[int]] = defaultdict(list)
    for bundle, index in enumerate(assignment):
        has_fraction = any(amount % 1 for name, amount in needs[bundle].items() if name != "CPU")
        if needs[bundle]:
            sharing[index, bundle if has_fraction else None].append(bundle)
    holdings = []
    for (index, _), bundles in sharing.items():
        total: Amounts = {}
        for bundle in bundles:
            add(total, needs[bundle])
        actor = _holder_class.options(
            num_cpus=total.pop("CPU", 0),
            num_gpus=total.pop("GPU", 0),
            memory=total.pop("memory", None),
            resources=total,
            scheduling_strategy=InGrant(index),
        ).remote()
        holdings.append(Holding(actor, bundles))
    return holdings


async def devices_of_bundles(
    needs: list[Amounts], holdings: list[Holding]
) -> list[private.Devices]:
    """Wait until every holder runs, and share out the devices that Ray gave them."""
    held = await asyncio.gather(*(holding.actor.devices.remote() for holding in holdings))
    found: list[private.Devices] = [{} for _ in needs]
    for holding, devices in zip(holdings, held, strict=True):
        for name, ids in devices.items():
            for bundle in holding.bundles:
                if amount := needs[bundle].get(name):
                    found[bundle][name] = [ids.pop(0) for _ in range(max(int(amount), 1))]
    return found
