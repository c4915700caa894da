"""Several hosts on one machine: network namespaces on a bridge, each with its own name and hosts file."""

import contextlib
import ctypes
import functools
import os
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path


def _run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


_NEW_MOUNTS, _NEW_NAME, _NEW_NETWORK = 0x00020000, 0x04000000, 0x40000000
_BIND, _RECURSIVE, _SLAVE, _DETACH = 0x1000, 0x4000, 0x80000, 2


def _enter(namespace, name):
    libc = ctypes.CDLL(None)
    descriptor = os.open(f"/run/netns/{namespace}", os.O_RDONLY)
    assert (libc.setns(descriptor, _NEW_NETWORK), libc.unshare(_NEW_NAME)) == (0, 0)
    os.close(descriptor)
    socket.sethostname(name)


def move_to_host(namespace, name, hosts_file, resolver):
    """Does to the calling process, which must have one thread, all that a host's `Prefix` does to a command."""
    libc = ctypes.CDLL(None, use_errno=True)

    def mount(source, target, kind, flags):
        result = libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)
        assert result == 0, f"{target}: {os.strerror(ctypes.get_errno())}"

    _enter(namespace, name)
    assert libc.unshare(_NEW_MOUNTS) == 0
    mount("", "/", "none", _SLAVE | _RECURSIVE)  # so that no other process sees what follows
    libc.umount2(b"/sys", _DETACH)
    mount(namespace, "/sys", "sysfs", 0)
    mount(hosts_file, "/etc/hosts", "none", _BIND)
    mount(resolver, "/etc/resolv.conf", "none", _BIND)


class Prefix(tuple):
    """The words that run a command on a host. A forked process gets there with `move_to_host(*prefix.host)`."""

    @property
    def host(self):
        return [self[3], *self[-3:]]


class Host:
    def __init__(self, namespace, name, link, address, files):
        self.namespace, self.name, self.link, self.address = namespace, name, link, address
        self._hosts_file = files / f"{namespace}.hosts"
        self.set_hosts_file("")
        # Nothing serves names here, unless a test listens on the namespace's own loopback.
        resolver = files / "resolv.conf"
        resolver.write_text("nameserver 127.0.0.1\n")
        setup = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/resolv.conf && shift 3'
        words = ["ip", "netns", "exec", namespace, "unshare", "--uts", "sh", "-c", f'{setup} && exec "$@"', "-"]
        self.prefix = Prefix([*words, name, str(self._hosts_file), str(resolver)])

    def enter(self):
        """Moves the calling process here. It keeps its hosts file."""
        _enter(self.namespace, self.name)

    def set_hosts_file(self, text):
        self._hosts_file.write_text(f"127.0.0.1 localhost\n{text}\n")

    def ip(self, *arguments):
        return _run("ip", "-n", self.namespace, *arguments)

    def run(self, *command, text=None):
        return _run("ip", "netns", "exec", self.namespace, *command, text=text)

    def filter_input(self, *rules):
        """Replaces the firewall's rules for incoming packets."""
        chain = "\n".join(["type filter hook input priority 0;", *rules])
        self.run("nft", "-f", "-", text=f"flush ruleset\ntable inet test {{\nchain input {{\n{chain}\n}}\n}}\n")

    def cut_off(self):
        self.filter_input(f'iifname "{self.link}" drop')
        self.run("nft", "add chain inet test output { type filter hook output priority 0; }")
        self.run("nft", f'add rule inet test output oifname "{self.link}" drop')

    def bytes_sent(self):
        return int(self.run("cat", f"/sys/class/net/{self.link}/statistics/tx_bytes"))


class Network:
    """It has no route to anywhere else."""

    @staticmethod
    @functools.cache
    def why_not():
        if missing := [tool for tool in ("ip", "nft", "unshare") if not shutil.which(tool)]:
            return f"several hosts need the programs {', '.join(missing)}"
        name = f"meshkit-{uuid.uuid4().hex[:8]}"
        if subprocess.run(["ip", "netns", "add", name], capture_output=True, check=False).returncode:
            return "this user may not make network namespaces"
        _run("ip", "netns", "delete", name)
        return None

    def __init__(self, files):
        self._files, self._namespaces = files, []
        self.switch = self._namespace()
        _run("ip", "-n", self.switch, "link", "add", "name", "br0", "up", "type", "bridge")

    def _namespace(self):
        self._namespaces.append(f"meshkit-{uuid.uuid4().hex[:8]}")
        _run("ip", "netns", "add", self._namespaces[-1])
        _run("ip", "-n", self._namespaces[-1], "link", "set", "lo", "up")
        return self._namespaces[-1]

    def host(self, name=None, link="eth0", ipv6=False, decoy=None):
        """A `decoy` is an address on a bridge that leads nowhere, listed before the real link."""
        number = len(self._namespaces)
        address = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        host = Host(self._namespace(), name or f"node{number}", link, address, self._files)
        if decoy:
            host.ip("link", "add", "name", "docker0", "up", "type", "bridge")
            host.ip("address", "add", decoy, "dev", "docker0")
        host.ip("link", "add", "name", link, "type", "veth", "peer", "name", f"port{number}", "netns", self.switch)
        _run("ip", "-n", self.switch, "link", "set", f"port{number}", "master", "br0", "up")
        host.ip("address", "add", *([f"{address}/64", "nodad"] if ipv6 else [f"{address}/24"]), "dev", link)
        host.ip("link", "set", link, "up")
        return host

    @contextlib.contextmanager
    def delay(self, hosts, seconds):
        """Gives the hosts a further link called `slow`, on which the nth has the address 10.78.0.n."""
        script = Path(__file__).with_name("delay_line.py")
        command = ["ip", "netns", "exec", self.switch, sys.executable, script, str(seconds), str(len(hosts))]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
            line.stdout.readline()
            for number, host in enumerate(hosts, 1):
                _run("ip", "-n", self.switch, "link", "set", f"slow{number}", "netns", host.namespace)
                host.ip("link", "set", f"slow{number}", "name", "slow", "mtu", 65000, "txqueuelen", 10000)
                host.ip("address", "add", f"10.78.0.{number}/24", "dev", "slow")
                host.ip("link", "set", "slow", "up")
                host.set_hosts_file("\n".join(f"{other.address} {other.name}" for other in hosts))
            yield {"MASTER_ADDR": hosts[0].address, "MESHKIT_INTERFACE": "slow", "GLOO_SOCKET_IFNAME": "slow"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for namespace in self._namespaces:
            _run("ip", "netns", "delete", namespace)
