"""Which port the API takes."""

import socket

import pytest

from raykorn.cluster.api import listener
from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import Listener
from tests.support import reserved_port


def port_taken(file, port):
    found, warnings = listener.listen(Listener(port=port), file)
    with found:
        return found.getsockname()[1], warnings


@pytest.mark.parametrize("configured", [0, None])
def test_the_last_free_port_is_tried_first(tmp_path, monkeypatch, configured):
    file, last = tmp_path / "api-port", reserved_port()
    file.write_text(str(last))
    with socket.create_server(("127.0.0.1", 0)) as usual:
        monkeypatch.setattr(listener, "USUAL_PORT", usual.getsockname()[1])
        port, warnings = port_taken(file, configured)
        assert (port, len(warnings)) == (last, configured is None)
        with socket.create_server(("127.0.0.1", last)):
            other, _ = port_taken(file, configured)
            with pytest.raises(BadInput, match="already in use"):
                port_taken(file, last)
    assert int(file.read_text()) == other != last


@pytest.mark.parametrize("text", ["", "x", "-1", "99999"])
def test_a_damaged_record_of_the_port_is_replaced(tmp_path, text):
    (file := tmp_path / "api-port").write_text(text)
    assert port_taken(file, 0) == (int(file.read_text()), [])
