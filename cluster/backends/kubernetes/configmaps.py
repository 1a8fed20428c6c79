"""Queues and options from YuniKorn's two ConfigMaps."""

import zlib
from collections.abc import Iterable

from raykorn.cluster.backends.kubernetes.informer import Informer
from raykorn.cluster.backends.kubernetes.session import Session
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.kubernetes.backend import Configured
from raykorn.protocol.kubernetes.objects import ConfigMap
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.yamlfile import MAX_BYTES

NAMES = ("yunikorn-defaults", "yunikorn-configs")  # the second overrides the first, key by key
GZIP = 16 + zlib.MAX_WBITS


def informers(session: Session, namespace: str) -> list[Informer[ConfigMap]]:
    """One for each name, because the RBAC allows no wider list."""
    path = f"/api/v1/namespaces/{namespace}/configmaps"
    return [Informer(session, ConfigMap, path, fieldSelector=f"metadata.name={n}") for n in NAMES]


def cached(watched: Iterable[Informer[ConfigMap]]) -> list[ConfigMap]:
    return [map for informer in watched for map in informer.cache.values()]


def read_options(maps: list[ConfigMap]) -> dict[str, str]:
    """The keys that are not queue files. Raises BadInput."""
    return _options(_merged_entries(maps))


def read_settings(
    maps: list[ConfigMap], fallback: str, partition: str
) -> tuple[Configured, list[str]]:
    """`fallback` is the queue file to use if neither ConfigMap has one. Raises BadInput.

    Returns the queue file's warnings too.
    """
    entries = _merged_entries(maps)
    options = _options(entries)
    key = f"{options.get('service.policyGroup') or 'queues'}.yaml"
    if key not in entries and (other := next(filter(_is_yaml, entries), None)):
        # It is probably mistyped, and going on without it would lift every quota.
        where = f"ConfigMap {entries[other][1].metadata.name}"
        raise BadInput(f"{where}: it has {quote(other)}, but the queues are read from {quote(key)}")
    text, source = entries.get(key, ("", None))
    if not text.strip():
        text, source = fallback, None
    queues = load_queues(text, f"ConfigMap {source.metadata.name}: {key}" if source else "queues")
    return Configured(queues.partition(partition), text, options, source), queues.warnings


def _merged_entries(maps: list[ConfigMap]) -> dict[str, tuple[str, ConfigMap]]:
    """Each key's text, and the ConfigMap that it is from."""
    return {key: (text, map) for map in maps for key, text in _entries(map).items()}


def _options(entries: dict[str, tuple[str, ConfigMap]]) -> dict[str, str]:
    return {key: text for key, (text, _) in entries.items() if not _is_yaml(key)}


def _is_yaml(key: str) -> bool:
    return key.lower().endswith((".yaml", ".yml"))


def _entries(map: ConfigMap) -> dict[str, str]:
    entries = dict(map.data)
    for key, packed in map.binary_data.items():
        try:
            if key.endswith(".gz"):
                # Stop one byte beyond the loader's limit, so that it reports a file too large.
                unpacked = zlib.decompressobj(GZIP).decompress(packed, MAX_BYTES + 1)
                entries[key.removesuffix(".gz")] = unpacked.decode("utf-8-sig")
            elif _is_yaml(key):  # kubectl puts a file here if it is not UTF-8
                entries[key] = packed.decode("utf-8-sig")
        except (zlib.error, UnicodeError) as error:
            raise BadInput(f"ConfigMap {map.metadata.name}: {key}: {error}") from None
    return entries
