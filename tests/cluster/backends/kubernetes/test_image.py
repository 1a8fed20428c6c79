"""Runs the Dockerfile's steps, and then the Deployment's container, with no container engine.

A mount namespace stands in for the container, and a new virtual environment for the base image.
"""

import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from tests.cluster.backends.kubernetes.control_plane import ROOT, ControlPlane
from tests.cluster.backends.kubernetes.manifests import node, pod
from tests.support import HANG_TIMEOUT, eventually, need, need_root, read, reserved_port

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(900)]

PYTHON = "/usr/bin/python3"  # unlike one in root's home, the image's user can run it
PATH = "/mnt/venv/bin:/usr/bin:/bin"


def dockerfile():
    text = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", " ")
    steps = [line.split(maxsplit=1) for line in text.splitlines() if not line.startswith("#")]
    assert [word for word, _ in steps] == ["FROM", "RUN", "USER", "ENTRYPOINT"]
    return dict(steps)


def in_image(image, script):
    """A command that runs the script with the image's files at /mnt."""
    return ["unshare", "--mount", "sh", "-ec", f"mount --bind {image} /mnt; cd /; {script}"]


def build(image, steps):
    (source := image / "source").mkdir(parents=True)
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    mount, command = steps["RUN"].split(maxsplit=1)
    assert mount == "--mount=target=/source,rw"
    script = f"{PYTHON} -m venv /mnt/venv; PATH={PATH}; {command.replace('/source', '/mnt/source')}"
    subprocess.run(in_image(image, script), check=True)
    shutil.rmtree(source)  # it was only mounted for that step


def in_container(image, steps, command):
    """With a read-only root, the pod's volumes and its account's token."""
    mounts = """mount --bind /mnt/run /run; mount --bind /mnt/tmp /tmp
        mount -o remount,bind,ro /mnt; mount -o remount,bind,ro /"""
    user = f"setpriv --reuid={steps['USER']} --regid=0 --clear-groups --no-new-privs"
    command = shlex.join(command).replace("/etc/raykorn", "/mnt/config")
    return in_image(image, f"{mounts}; exec {user} {command}")


def test_the_image_runs_as_the_deployment_says_and_binds_a_plain_pod(tmp_path):
    need_root()
    need(PYTHON)
    steps, image, port = dockerfile(), tmp_path / "image", reserved_port()
    build(image, steps)
    manifests = yaml.safe_load_all((ROOT / "deploy" / "scheduler.yaml").read_text())
    manifests = {one["kind"]: one for one in manifests}
    (container,) = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]

    with ControlPlane(tmp_path) as plane:
        plane.start()
        # No Service routes anything here, so this one is an alias of loopback.
        manifests["Service"]["spec"] = {"type": "ExternalName", "externalName": "localhost"}
        for manifest in manifests.values():
            plane.create(manifest)
        config = yaml.safe_load(manifests["ConfigMap"]["data"]["ray-config.yaml"])
        config["kubernetes"]["admission"] |= {"host": "127.0.0.1", "port": port}
        account = image / "run/secrets/kubernetes.io/serviceaccount"
        for folder in (account, image / "config", image / "tmp"):
            folder.mkdir(parents=True)
        (image / "tmp").chmod(0o1777)
        (image / "config/ray-config.yaml").write_text(yaml.dump(config | {"api": {"port": 0}}))
        (account / "token").write_text(plane.service_account_token())
        (account / "ca.crt").write_text(plane.ca.read_text())
        env = {one["name"]: one["value"] for one in container["env"]} | {"PATH": PATH}
        env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)}

        def is_called():
            assert running.poll() is None, read(tmp_path / "output")
            probe = in_container(image, steps, container["readinessProbe"]["exec"]["command"])
            result = subprocess.run(probe, env=env, capture_output=True, text=True)
            return f"Webhook https://raykorn-admission.yunikorn.svc:{port}" in result.stdout

        command = [*yaml.safe_load(steps["ENTRYPOINT"]), *container["args"]]
        with (tmp_path / "output").open("w") as output:
            running = subprocess.Popen(
                in_container(image, steps, command), env=env, stdout=output, stderr=output
            )
        try:
            eventually(is_called)
            plane.create(node("n"))
            plane.create(pod("plain", schedulerName=None))
            url = "/api/v1/namespaces/default/pods/plain"
            eventually(lambda: plane.call("GET", url)["spec"].get("nodeName") == "n")
        finally:
            running.terminate()
            status = running.wait(HANG_TIMEOUT)
        assert status == 0, read(tmp_path / "output")
    shutil.rmtree(image)
