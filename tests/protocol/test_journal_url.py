"""The key `journal`, whose password must appear in no message."""

import pytest

from raykorn.protocol.errors import BadInput
from raykorn.protocol.journal_url import split_password
from raykorn.protocol.launch import read_launch_config


@pytest.mark.parametrize(
    ("url", "public", "secrets"),
    [
        ("postgresql://u@h/db", "postgresql://u@h/db", {}),
        (" postgres://u:a%40b?c@h:5,[::1]/db", "postgres://u@h:5,[::1]/db", {"password": "a@b?c"}),
        (
            "postgresql:///db?password=p&host=/run/pg&sslpassword=s",
            "postgresql:///db?host=/run/pg",
            {"password": "p", "sslpassword": "s"},
        ),
    ],
)
def test_a_url_is_split_from_its_passwords(url, public, secrets):
    assert split_password(url) == (public, secrets)


@pytest.mark.parametrize(
    "text",
    [
        "journal: postgresql://u:se/cret@h/db",
        "journal: postgresql://u:se@cret@h/db",
        "journal: 'host=h password=secret'",
        "journal: mysql://u:secret@h/db",
        "journal:postgresql://u:secret@h/db",
        "journal: [postgresql://u:secret@h/db]",
        "jurnal: postgresql://u:secret@h/db",
        "queues: q\nray: postgresql://u:secret@h/db",
    ],
)
def test_a_mistake_is_placed_and_shows_no_password(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(BadInput, match=r"config\.yaml") as refusal:
        read_launch_config(path)
    assert "cret" not in str(refusal.value)
