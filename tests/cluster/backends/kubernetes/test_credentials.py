"""Kubeconfigs as clouds and installers write them, on a real API server."""

import asyncio
import base64
import json
import os
import tempfile
from datetime import datetime, timedelta, timezone

import pytest

from raykorn.cluster.backends.kubernetes import credentials, informer, session
from raykorn.cluster.backends.kubernetes.informer import Informer
from raykorn.cluster.backends.kubernetes.session import Session
from raykorn.protocol.errors import BadInput, Unavailable
from raykorn.protocol.kubernetes.objects import Namespace
from raykorn.protocol.launch import KubernetesSection
from tests.cluster.backends.kubernetes.proxy import SILENT, Proxy
from tests.support import HANG_TIMEOUT, alive, read

PLUGIN = """#!/bin/sh
echo $$ >>"$HOME/runs"
while [ -e "$HOME/hang" ]; do sleep 0.05; done
cat "$HOME/answer"
"""


def session_in(home, **environment):
    return Session(KubernetesSection(), {"HOME": str(home), "PATH": os.defpath, **environment})


async def who(session):
    reply = await session.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return json.loads(reply)["status"]["userInfo"]["username"]


def ask_who(home, **environment):
    async def ask():
        async with session_in(home, **environment) as session:
            return await who(session)

    return asyncio.run(ask())


async def until(condition):
    for _ in range(HANG_TIMEOUT * 50):
        if await condition():
            return
        await asyncio.sleep(0.02)
    pytest.fail("the condition never came true")


def install(plane, home, user, **fields):
    (home / ".kube").mkdir(exist_ok=True)
    plane.kubeconfig("moved", user, **fields).replace(home / ".kube" / "config")


def install_plugin(plane, home):
    (home / "plugin").write_text(PLUGIN)
    (home / "plugin").chmod(0o755)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "../plugin"}
    install(plane, home, {"exec": plugin})


def set_answer(home, token, lasts):
    expiry = (datetime.now(timezone.utc) + timedelta(seconds=lasts)).isoformat()
    status = {"token": token, "expirationTimestamp": expiry}
    (home / "answer").write_text(json.dumps({"kind": "ExecCredential", "status": status}))


def test_a_key_in_the_kubeconfig_reaches_no_file(plane, tmp_path, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    files = {"client-certificate-data": "client.crt", "client-key-data": "sa.key"}
    encoded = {
        key: base64.b64encode((plane.folder / name).read_bytes()) for key, name in files.items()
    }
    install(plane, tmp_path, {key: data.decode() for key, data in encoded.items()})
    assert (ask_who(tmp_path), list(scratch.iterdir())) == ("carol", [])


def test_of_several_files_the_first_names_the_context(plane, tmp_path):
    first = plane.kubeconfig("first", {"token": plane.token_of("ann")})
    second = plane.kubeconfig("second", {"token": plane.token_of("bob")})
    second.write_text(second.read_text().replace('"it"', '"other"'))
    assert ask_who(tmp_path, KUBECONFIG=f"{first}:{second}") == "ann"


def test_a_plugin_runs_again_only_when_its_answer_is_old_and_holds_up_no_request(
    plane, tmp_path, monkeypatch
):
    monkeypatch.setattr(session, "RELOAD_INTERVAL", 0)
    monkeypatch.setattr(session, "MIN_RELOAD_INTERVAL", 0)
    install_plugin(plane, tmp_path)

    def runs():
        return len(read(tmp_path / "runs").split())

    async def scenario():
        set_answer(tmp_path, plane.token_of("ann"), lasts=3600)
        async with session_in(tmp_path) as lasting:
            assert {await who(lasting) for _ in range(20)} == {"ann"}
        assert runs() == 1

        set_answer(tmp_path, plane.token_of("ann"), lasts=0)
        async with session_in(tmp_path) as brief:
            assert await who(brief) == "ann"
            (tmp_path / "hang").touch()

            async def is_hanging():
                is_ann, last = await who(brief) == "ann", read(tmp_path / "runs").split()[-1]
                return is_ann and alive(last)

            async def is_bob():
                return await who(brief) == "bob"

            await until(is_hanging)
            assert await who(brief) == "ann"
            set_answer(tmp_path, plane.token_of("bob"), lasts=3600)
            (tmp_path / "hang").unlink()
            await until(is_bob)

    asyncio.run(scenario())


def test_a_plugin_that_hangs_is_killed_and_named(plane, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "PLUGIN_TIMEOUT", 0.5)
    install_plugin(plane, tmp_path)
    (tmp_path / "hang").touch()
    with pytest.raises(BadInput, match=r"\.kube/config: \.\./plugin did not answer within 0\.5s"):
        ask_who(tmp_path)
    assert not any(map(alive, read(tmp_path / "runs").split()))


def test_no_error_about_a_kubeconfig_shows_its_token(plane, tmp_path):
    with pytest.raises(BadInput, match=r"\.kube/config: there is no such file"):
        ask_who(tmp_path)
    install(plane, tmp_path, {"token": "hunter2"})
    file = tmp_path / ".kube" / "config"
    whole = file.read_text()
    for old, new in (
        ('"user": {', '"usr": {'),
        ('"token"', '"auth-provider": {"name": "oidc", "config": {"refresh-token": "r"}}, "token"'),
        ("}]}", ""),
    ):
        file.write_text(whole.replace(old, new))
        with pytest.raises((BadInput, Unavailable)) as caught:
            ask_who(tmp_path)
        assert "hunter2" not in str(caught.value)


def test_a_watch_that_falls_silent_is_opened_again(plane, tmp_path, monkeypatch):
    monkeypatch.setattr(informer, "WATCH_TIMEOUT", 1)
    monkeypatch.setattr(informer, "WATCH_GRACE", 0.1)
    seen = []

    async def scenario():
        async with session_in(tmp_path) as opened:
            namespaces = Informer(opened, Namespace)
            await namespaces.load()
            plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "late"}})
            watching = asyncio.create_task(namespaces.watch(seen.extend))

            async def has_seen_it():
                return any(event.object.path == "late" for event in seen)

            await until(has_seen_it)
            watching.cancel()

    with Proxy(plane) as proxy:
        proxy.injected.append(("watch=true", SILENT))
        install(plane, tmp_path, {"token": plane.token}, server=proxy.url)
        asyncio.run(scenario())
        proxy.shutdown()
    assert proxy.injected == []
