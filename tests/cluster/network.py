"""Hosts in network namespaces of a test's own, joined by a bridge, with no route out.

The namespaces have no names, so they go with the last process that is in them.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support import need, need_root

CLONE_NEWNET = 0x40000000
OWN_NAMESPACE = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Host:
    def __init__(self, address):
        self.address = address
        with self._returning():
            _check(_libc.unshare(CLONE_NEWNET))
            self.namespace = os.open(OWN_NAMESPACE, os.O_RDONLY)

    @contextmanager
    def _returning(self):
        before = os.open(OWN_NAMESPACE, os.O_RDONLY)
        try:
            yield
        finally:
            _check(_libc.setns(before, CLONE_NEWNET))
            os.close(before)

    @contextmanager
    def entered(self):
        """This thread's new sockets and processes are the host's."""
        with self._returning():
            _check(_libc.setns(self.namespace, CLONE_NEWNET))
            yield

    def run(self, command, text):
        with self.entered():
            subprocess.run(command, input=text, text=True, check=True)

    @contextmanager
    def dropping(self, condition):
        """Packets that arrive and meet this nftables condition are lost."""
        chain = f"type filter hook input priority 0; iifname != lo {condition} drop;"
        self.run(["nft", "-f", "-"], f"table inet cut {{ chain in {{ {chain} }}; }}\n")
        try:
            yield
        finally:
            self.run(["nft", "-f", "-"], "delete table inet cut\n")


class Network:
    def __init__(self, *names):
        need_root()
        need("ip")
        need("nft")
        self.switch = Host("10.7.0.254")  # for the clients and the database
        self.hosts = {name: Host(f"10.7.0.{number}") for number, name in enumerate(names, 1)}
        _ip(self.switch, "link add br0 type bridge", *_bring_up("br0", self.switch))
        for name, host in self.hosts.items():
            there = f"/proc/{os.getpid()}/fd/{host.namespace}"
            pair = f"link add {name} type veth peer name eth0 netns {there}"
            _ip(self.switch, pair, f"link set {name} master br0 up")
            _ip(host, *_bring_up("eth0", host))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in (self.switch, *self.hosts.values()):
            os.close(host.namespace)

    @contextmanager
    def cut_off(self, name):
        """Nothing passes in either direction."""
        others = (
            host for host in (self.switch, *self.hosts.values()) if host is not self.hosts[name]
        )
        with ExitStack() as cuts:
            for host in others:
                cuts.enter_context(host.dropping(f"ip saddr {self.hosts[name].address}"))
            cuts.enter_context(self.hosts[name].dropping("meta nfproto ipv4"))
            yield


def _bring_up(device, host):
    return [
        f"address add {host.address}/24 dev {device}",
        f"link set {device} up",
        "link set lo up",
    ]


def _ip(host, *commands):
    host.run(["ip", "-batch", "-"], "\n".join(commands) + "\n")
