"""The runner's wire types agree with the backend's commands and events, field for field."""

from typing import get_origin

import msgspec
import pytest
from typing_extensions import get_type_hints

from raykorn.cluster.backends.ray.runner_codec import decode_event, encode_command
from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire
from raykorn.protocol.jobs import RayJob, Used

# No field has its default, so one that the codec drops shows.
COMMANDS = [
    b.Start(
        *("key", "n", ["true"], {"A": "1"}, (1,), "/a", "/b", 2.0, 3.0, 4, "0f", "f0", 5, "s"),
        *("e1", {"TPU": 1}, (24, 80), True, RayJob("id", {"a": "b"}, {"pip": ["c"]}, {"d": "e2"})),
        fence_after=6.0,
        user="ines",
        is_admins=True,
    ),
    b.Recall("slot", "n", ["key"]),
    b.Stop("key", "n"),
    b.SetTimeLimit("key", "n", 5.0),
    b.Forget("key", "n"),
]
USED = Used(0.5, 100, 50.0)
EVENTS = [
    b.Recalled("slot", "n", ["key"]),
    b.Started("key", "n", 1.0, ["w"]),
    b.Measured("key", "n", 1.5, USED, 1.2),
    b.Exited("key", "n", 2.0, 1.0, 137, 9, True, True, 3, True, "e", True, ["w"], USED),
]


def name_of(message):
    return type(message).__name__


def json_type(annotation):
    """JSON has arrays, and does not tell a tuple from a list."""
    return list[annotation.__args__[0]] if get_origin(annotation) is tuple else annotation


@pytest.mark.parametrize("message", COMMANDS + EVENTS, ids=name_of)
def test_a_wire_type_has_the_fields_of_its_backend_type(message):
    fields = msgspec.structs.fields(message)
    on_the_wire = get_type_hints(getattr(wire, name_of(message)))
    assert on_the_wire.pop("type").__args__ == (message.__struct_config__.tag,)
    if isinstance(message, b.Start):  # the link adds these
        for added in ("grant", "failure", "refuses_unconfined", "withheld", "isolation"):
            del on_the_wire[added]
        on_the_wire["pty"] |= None  # the wire leaves these out, and never sends a null
        assert get_type_hints(on_the_wire["ray_job"]) == get_type_hints(RayJob)
        on_the_wire["ray_job"] = RayJob | None
    if isinstance(message, b.Exited):  # the wire leaves the code out, and never sends a null
        on_the_wire["code"] |= None
    if "used" in on_the_wire:
        assert get_type_hints(on_the_wire["used"]) == get_type_hints(Used)
        on_the_wire["used"] = Used | None if isinstance(message, b.Exited) else Used
    assert on_the_wire == {field.encode_name: json_type(field.type) for field in fields}
    assert all(getattr(message, field.name) != field.default for field in fields)


@pytest.mark.parametrize("command", COMMANDS, ids=name_of)
def test_a_command_is_encoded_with_every_field(command):
    assert msgspec.json.encode(encode_command(command)) == msgspec.json.encode(command)


@pytest.mark.parametrize("event", EVENTS, ids=name_of)
def test_an_event_is_decoded_with_every_field(event):
    assert decode_event(msgspec.to_builtins(event)) == event


@pytest.mark.parametrize("name", sorted(wire.Exited.__optional_keys__))
def test_a_field_that_an_exit_leaves_out_has_the_backends_default(name):
    encoded = msgspec.to_builtins(EVENTS[-1])
    del encoded[name]
    assert decode_event(encoded) == msgspec.convert(encoded, b.Exited)
