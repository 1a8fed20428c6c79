from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykorn.protocol.errors import BadInput
from raykorn.protocol.resources import CPU, GPU, MEMORY, show
from raykorn.protocol.units import parse_amount, parse_duration, parse_quota, show_duration


@pytest.mark.parametrize(
    ("name", "text", "amount"),
    [
        (CPU, "0.5", 500), (CPU, "500m", 500), (CPU, 2, 2000), (CPU, " .25 ", 250),
        (MEMORY, "4G", 4 * 10**9), (MEMORY, "4GB", 4 * 10**9), (MEMORY, "4 gb", 4 * 10**9),
        (MEMORY, "4GiB", 4 * 2**30), (MEMORY, "1.5Gi", 3 * 2**29), (MEMORY, "1e9", 10**9),
        (GPU, "1", 1000), ("licence", "3", 3), ("disk", "2k", 2000),
    ],
)  # fmt: skip
def test_amounts_are_read_as_people_type_them(name, text, amount):
    assert parse_amount(name, text) == amount


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (CPU, "-1", "not an amount"), (CPU, "0,5", "not an amount"), (CPU, "2G", "not an amount"),
        (CPU, "nan", "not an amount"), (CPU, "0.0001", "too fine"), ("licence", "1.5", "too fine"),
        (MEMORY, "512m", "for millions write 512M"), (MEMORY, "9Ei", "too large"),
    ],
)  # fmt: skip
def test_an_invalid_amount_is_refused(name, text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_amount(name, text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("01:30:00", 5400),
        ("1:30", 90),
        ("36:00:00", 129600),
        ("1-12:00:00", 129600),
        ("1-12", 129600),
        ("1-12:30", 131400),
    ],
)
def test_durations_are_read(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "1h30", "-5s", "soon", "1:", "1-", "1:2:3:4", "inf", "999999999d"]
)
def test_an_invalid_duration_is_refused(text):
    with pytest.raises(BadInput):
        parse_duration(text)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text("0123456789.eEmkKMGiBhsd -+²٣", max_size=12), st.sampled_from([CPU, MEMORY, "x"]))
def test_any_text_gives_a_number_or_a_message(text, name):
    for parse in (parse_amount, parse_quota, lambda _, text: parse_duration(text)):
        with suppress(BadInput):
            assert parse(name, text) >= 0


def test_amounts_and_durations_are_shown_briefly():
    assert show({CPU: 10_000, MEMORY: 3 * 2**29, GPU: 500}) == "10 CPU, 1.5Gi memory, 0.5 GPU"
    assert [show_duration(s) for s in (0.004, 3, 61, 5400, 90061)] == [
        "4ms",
        "3s",
        "1m1s",
        "1h30m",
        "1d1h",
    ]
