"""Piped input is consumed only once a process has read, and is kept for its next attempt."""

import os
import socket

import pytest

from raykorn.cluster.client import input as module
from raykorn.cluster.client.input import Input
from raykorn.protocol.errors import RaykornError


@pytest.fixture(params=["pipe", "file", "socket"])
def holding(request, tmp_path):
    """Makes a descriptor from which these bytes, and then the end, can be read."""
    opened = []

    def make(data):
        if request.param == "file":
            (tmp_path / "input").write_bytes(data)
            opened.append(os.open(tmp_path / "input", os.O_RDONLY))
        else:
            pair = (
                os.pipe()
                if request.param == "pipe"
                else map(socket.socket.detach, socket.socketpair())
            )
            reading, writing = pair
            os.write(writing, data)
            os.close(writing)
            opened.append(reading)
        return opened[-1]

    yield make
    for descriptor in opened:
        os.close(descriptor)


def read_all(input):
    data, last = b"", False
    while not last:
        piece, last = input.piece_at(len(data), timeout=60)
        data += piece
    return data


def test_input_that_no_process_reads_is_left_for_the_shell(holding):
    descriptor = holding(b"one\ntwo\n")
    assert Input.if_piped(descriptor).piece_at(0, timeout=60) == (b"one\ntwo\n", False)
    assert os.read(descriptor, 99) == b"one\ntwo\n"


def test_input_that_is_read_is_consumed_and_can_be_had_again(holding):
    descriptor = holding(b"one\ntwo\n")
    input = Input.if_piped(descriptor)
    input.piece_at(0, timeout=60)
    input.consume()
    assert (read_all(input), read_all(input), os.read(descriptor, 99)) == (b"one\ntwo\n",) * 2 + (
        b"",
    )


def test_empty_input_and_dev_null_are_no_input(holding):
    with open(os.devnull) as null:
        assert (Input.if_piped(holding(b"")), Input.if_piped(null.fileno())) == (None, None)


def test_input_beyond_what_is_kept_cannot_be_had_again(monkeypatch):
    monkeypatch.setattr(module, "MAX_KEPT", 100)
    monkeypatch.setattr(module, "MAX_PIECE", 30)
    data = os.urandom(1000)
    input = Input.of_bytes(data)
    assert read_all(input) == data
    with pytest.raises(RaykornError, match="is not kept"):
        read_all(input)
