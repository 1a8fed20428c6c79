"""si.v1's messages, from `si.proto` as `make proto` compiles it.

They live in a pool of their own, so a program may also load its own copy of the interface.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from raykorn.protocol.resources import GPU, MILLI, Resources

SERVICE = "si.v1.Scheduler"
ALLOCATION, APPLICATION, NODE = STREAMS = ("Allocation", "Application", "Node")

_pool = descriptor_pool.DescriptorPool()
_compiled = Path(__file__).with_name("si.binpb").read_bytes()
_pool.Add(descriptor_pb2.FileDescriptorSet.FromString(_compiled).file[0])


def message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"si.v1.{name}"))


def amounts(resource: Any) -> Resources:
    quantities = sorted(resource.resources.items())
    return {name: q.value * (MILLI if name == GPU else 1) for name, q in quantities}
