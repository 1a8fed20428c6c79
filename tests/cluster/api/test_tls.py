"""The API and gRPC over TLS, with a certificate that does not name 127.0.0.1."""

import os
import signal

import grpc
import pytest

from raykorn.protocol import si
from tests.certificates import issue, make_ca
from tests.cluster.live import Cluster
from tests.support import HANG_TIMEOUT

pytestmark = pytest.mark.ray

TLS = "{port: 0, tls: {cert: keys/head.pem, key: keys/head.key}}"


@pytest.fixture(scope="session")
def with_tls(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("tls")) as cluster:
        (keys := cluster.folder / "keys").mkdir()
        make_ca(keys)
        make_ca(keys, "stranger")
        issue(keys, "head")
        issue(keys, "sibling")
        config = f"backend: simulated\napi: {TLS}\ngrpc: {TLS}"
        (cluster.folder / "ray-config.yaml").write_text(config)
        cluster.up()
        yield cluster


@pytest.fixture
def secured(with_tls):
    return with_tls


def test_local_commands_trust_their_own_scheduler_and_no_other_of_its_ca(secured):
    assert secured.json("status")["api_url"].startswith("https://127.0.0.1:")
    secured.run("run", "true")
    own = secured.state.api_cert.read_text()
    secured.state.api_cert.write_text((secured.folder / "keys/sibling.pem").read_text())
    try:
        assert "its certificate is refused" in secured.refuses("jobs", status=3)
    finally:
        secured.state.api_cert.write_text(own)


@pytest.mark.parametrize(
    ("url", "ca", "status", "message"),
    [
        ("https://localhost", "keys/ca.pem", 0, "no unfinished jobs"),
        ("https://localhost", "", 3, "for a private CA, set RAYKORN_CA_FILE"),
        ("https://localhost", "keys/stranger.pem", 3, "its certificate is refused"),
        ("https://127.0.0.1", "keys/ca.pem", 3, "put one of its names in the URL"),
        ("http://localhost", "", 3, "if it serves TLS, use https://"),
        ("https://localhost", "none.pem", 2, "RAYKORN_CA_FILE: cannot read none.pem"),
        ("https://localhost", "keys/ca.key", 2, "keys/ca.key holds no PEM certificate"),
    ],
)
def test_a_client_elsewhere_needs_the_ca_and_a_name(secured, monkeypatch, url, ca, status, message):
    port = secured.state.api_url.read_text().rpartition(":")[2]
    monkeypatch.setitem(secured.env, "RAYKORN_URL", f"{url}:{port}")
    monkeypatch.setitem(secured.env, "RAYKORN_CA_FILE", ca)
    assert message in secured.run("jobs", status=status).stderr


def test_grpc_answers_over_tls_only(secured):
    address = secured.get("/status")["grpc_address"]
    trusting = grpc.ssl_channel_credentials((secured.folder / "keys/ca.pem").read_bytes())
    direct = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "localhost")]
    for channel, code in (
        (grpc.secure_channel(address, trusting, direct), grpc.StatusCode.UNAUTHENTICATED),
        (grpc.insecure_channel(address, direct), grpc.StatusCode.UNAVAILABLE),
    ):
        with channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(f"/{si.SERVICE}/RegisterResourceManager")(b"", timeout=HANG_TIMEOUT)
        assert refusal.value.code() == code


def test_a_restarted_api_serves_the_same_certificate_though_its_files_have_gone(secured):
    keys, before = secured.folder / "keys", secured.json("status")
    moved = keys.rename(keys.with_name("moved"))
    try:
        os.kill(before["api_pid"], signal.SIGKILL)
        assert secured.json("status")["api_restarts"] == before["api_restarts"] + 1
    finally:
        moved.rename(keys)
