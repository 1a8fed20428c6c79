"""Compares what the shim, the core and the placeholder manager hold with what really exists."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from raykorn.protocol.backend import Inventory
from raykorn.protocol.views import AuditSnapshot

K = TypeVar("K", str, int)


def differences(
    shim: AuditSnapshot, core: AuditSnapshot, manager: AuditSnapshot, backend: Inventory
) -> list[str]:
    """On a busy system a difference may be only a message in flight, so callers check twice."""
    processes = {key: node for key, node in shim.processes.items() if node not in backend.silent}
    reserved = shim.placement_groups | shim.placeholders
    on_kubernetes = any(isinstance(id, str) for id in reserved | backend.placement_groups)
    holder = "placeholder pod" if on_kubernetes else "placement group"
    return [
        *(f"core: {violation}" for violation in core.violations),
        *(f"node {node}: its agent does not answer" for node in backend.silent),
        *_compare("job", _present(shim.apps), "core", _present(core.apps)),
        *_compare("attempt", shim.attempts, "core", core.attempts),
        *_compare("foreign work", shim.foreign, "core", core.foreign),
        *_compare("node", _present(shim.nodes), "core", _present(core.nodes)),
        *_compare("node", _present(shim.nodes), "backend", _present(backend.nodes)),
        *_compare("placeholder", shim.placeholders, "placeholder manager", manager.placeholders),
        *_compare(holder, reserved, "backend", backend.placement_groups),
        *_compare("process of", processes, "backend", backend.processes),
    ]


def _present(names: Iterable[str]) -> dict[str, str]:
    return dict.fromkeys(names, "")


def _compare(
    what: str, ours: Mapping[K, str], other: str, theirs: Mapping[K, str]
) -> Iterator[str]:
    """Each mapping gives the node of a key, or an empty string if it has none."""
    differing = [key for key, node in ours.items() if theirs.get(key) != node]
    for key in sorted(differing + [key for key in theirs if key not in ours]):
        if key not in ours:
            yield f"{what} {key}: the {other} has it, and the shim does not"
        elif key not in theirs:
            yield f"{what} {key}: the shim has it, and the {other} does not"
        else:
            here, there = (f"on {node}" if node else "waiting" for node in (ours[key], theirs[key]))
            yield f"{what} {key}: the shim has it {here}, and the {other} {there}"
