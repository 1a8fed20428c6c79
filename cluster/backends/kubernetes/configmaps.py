"""Queues and options from YuniKorn's two ConfigMaps."""

import zlib

from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes.backend import Configured
from raykorn.protocol.kubernetes.objects import ConfigMap
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.yamlfile import MAX_BYTES

NAMES = ("yunikorn-defaults", "yunikorn-configs")  # the second overrides the first, key by key
GZIP = 16 + zlib.MAX_WBITS


def read_settings(maps: list[ConfigMap], fallback: str, partition: str) -> Configured:
    """`fallback` is the queue file to use if neither ConfigMap has one. Raises BadInput."""
    entries = {key: (text, map) for map in maps for key, text in _entries(map).items()}
    options = {key: text for key, (text, _) in entries.items() if not key.endswith(".yaml")}
    key = f"{options.get('service.policyGroup') or 'queues'}.yaml"
    text, source = entries.get(key, ("", None))
    if not text.strip():
        text, source = fallback, None
    name = f"ConfigMap {source.metadata.name}: {key}" if source else "queues"
    return Configured(load_queues(text, name).partition(partition), text, options, source)


def _entries(map: ConfigMap) -> dict[str, str]:
    entries = dict(map.data)
    for key, packed in map.binary_data.items():
        if key.endswith(".gz"):
            try:
                # Stop one byte beyond the loader's limit, so that it reports a file too large.
                unpacked = zlib.decompressobj(GZIP).decompress(packed, MAX_BYTES + 1)
                entries[key.removesuffix(".gz")] = unpacked.decode("utf-8-sig")
            except (zlib.error, UnicodeError) as error:
                raise BadInput(f"ConfigMap {map.metadata.name}: {key}: {error}") from None
    return entries
