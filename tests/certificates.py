"""A private CA and what it signs, made with the openssl program."""

import subprocess

from tests.support import need

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"


def openssl(folder, arguments):
    need("openssl")
    subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)


def make_ca(folder, name="ca"):
    usage = "-addext keyUsage=critical,keyCertSign"
    openssl(
        folder, f"req -x509 {NEW_KEY} -subj /CN={name} {usage} -keyout {name}.key -out {name}.pem"
    )


def issue(folder, name, days=1):
    """Write NAME.pem and NAME.key. ca.pem signs them, for `localhost` but not for 127.0.0.1."""
    (folder / "names").write_text("subjectAltName=DNS:localhost\nauthorityKeyIdentifier=keyid")
    openssl(folder, f"req {NEW_KEY} -subj /CN={name} -keyout {name}.key -out request")
    signer = "-CA ca.pem -CAkey ca.key -CAcreateserial"
    openssl(folder, f"x509 -req -in request {signer} -days {days} -extfile names -out {name}.pem")
