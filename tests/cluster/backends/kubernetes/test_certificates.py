"""The webhook's certificates over years, and its settings in ray-config.yaml."""

from datetime import datetime, timedelta, timezone

import pytest
from cryptography import x509

from raykorn.cluster.backends.kubernetes.admission import certificates as c
from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import read_launch_config

START = datetime(2030, 1, 1, tzinfo=timezone.utc)


def test_what_is_served_is_always_valid_and_has_been_trusted_for_weeks():
    authorities, trusted_since = [], {}
    for now in (START + timedelta(days=days) for days in range(0, 1500, 3)):
        authorities = c.renewed(authorities, now)
        for trusted in x509.load_pem_x509_certificates(c.bundle(authorities)):
            trusted_since.setdefault(trusted, now - timedelta(days=99) if now == START else now)
        signer = c.signer(authorities, now)
        served = x509.load_pem_x509_certificate(c.server_certificate(signer, "::1", now))
        served.verify_directly_issued_by(signer.certificate)
        assert served.not_valid_before_utc < now < served.not_valid_after_utc - timedelta(days=30)
        assert now - trusted_since[signer.certificate] > timedelta(days=21)
        assert len(authorities) <= 2
    assert len(trusted_since) == 6


def test_after_years_of_downtime_there_is_one_new_authority():
    later = START + timedelta(days=1000)
    (only,) = c.renewed(c.renewed([], START), later)
    assert c.signer([only], later).expires == later + c.LIFETIME


def read(tmp_path, section):
    file = tmp_path / "ray-config.yaml"
    file.write_text(f"backend: kubernetes\nkubernetes:\n  admission: {section}")
    return read_launch_config(file)[0].kubernetes


@pytest.mark.parametrize(
    ("section", "host", "url"),
    [
        ("{}", "127.0.0.1", "https://127.0.0.1:9089"),
        ("{host: '::1', port: 7}", "::1", "https://[::1]:7"),
        ("{host: 0.0.0.0, url: 'https://head.example/'}", "0.0.0.0", "https://head.example"),
        ("{service: hook}", "0.0.0.0", "https://hook.yunikorn.svc:9089"),
    ],
)
def test_where_it_listens_and_is_called(tmp_path, section, host, url):
    settings = read(tmp_path, section)
    assert (settings.admission.host, settings.admission_url) == (host, url)


@pytest.mark.parametrize(
    ("section", "error"),
    [
        ("{url: 'http://a'}", "url: 'http://a' is not https://HOST"),
        ("{url: 'https://a:99999'}", "is not https://HOST"),
        ("{url: 'https://a', service: b}", "service: give either"),
        ("{host: 0.0.0.0}", "host: 0.0.0.0 is no address to call"),
        ("{failure_policy: fail}", "must be 'Ignore' or 'Fail'"),
    ],
)
def test_a_bad_section_is_refused_with_its_place(tmp_path, section, error):
    with pytest.raises(BadInput, match=rf"ray-config\.yaml:3: kubernetes\.admission\..*{error}"):
        read(tmp_path, section)
