"""The `notifications` of ray-config.yaml."""

import pytest

from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import read_launch_config

URL = "https://hooks.example/s3cret"


def read(tmp_path, value):
    (file := tmp_path / "ray-config.yaml").write_text(f"backend: ray\nnotifications: {value}")
    return read_launch_config(file)[0]


def test_queues_become_full_paths_and_the_url_is_not_shown(tmp_path):
    config = read(tmp_path, f'[{{url: "{URL}", events: [failed], queues: [ML, root.web, root]}}]')
    (entry,) = config.notifications
    assert (entry.url, entry.queues) == (URL, ["root.ml", "root.web", "root"])
    assert "s3cret" not in repr(config) + entry.key


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"\n- url: {URL}\n  events: [faild]", "4: notifications[0].events[0]: 'faild' is not"),
        (f"\n- url: {URL}\n  events: [canceled]", "did you mean cancelled?"),
        (f"\n- url: {URL}\n  events: failed", "must be a list"),
        (f"\n- url: {URL}\n  event: [failed]", "did you mean events?"),
        (f"\n- url: {URL}\n  queues: [root.*]", "cannot be a queue"),
        ("\n- url: hooks.example/s3cret", "3: notifications[0].url: must begin with https://"),
        ("\n- url: file:///s3cret", "must begin with https://"),
        ("\n- url: https:///s3cret", "no valid host"),
        ("\n- url: https://hooks..example/s3cret", "no valid host"),
        ("\n- url: https://hooks.example:s3cret/", "no valid host and port"),
        ("\n- url: https://[s3cret/", "no valid host"),
        (f"\n- url: {URL} x", "has a space"),
        ("\n- events: [failed]", "url: is required"),
        (f"\n- {URL}", "must be a mapping such as"),
        (f'\n- {{"url:{URL}"}}', "with a space after url:"),
        (URL, "2: notifications: must be a list"),
        (f"\n- url: {URL}" * 17, "at most 16"),
    ],
)
def test_a_mistake_is_named_without_the_secret(tmp_path, value, message):
    with pytest.raises(BadInput) as failure:
        read(tmp_path, value)
    assert message in str(failure.value)
    assert "s3cret" not in str(failure.value)
