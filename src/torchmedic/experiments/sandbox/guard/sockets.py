"""Lets a job reach the sockets that it has bound itself, and name services."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import socket
import struct
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import psutil

from torchmedic.experiments.sandbox.guard import escapes
from torchmedic.experiments.sandbox.guard.calls import Denied, Syscall, Target, is_within
from torchmedic.probe.redirect import GUARD_ADDRESS, GUARD_ANSWER

Address = IPv4Address | IPv6Address

# These answer who a user or a host is, or are part of the GPU's driver.
_SERVICES = """
    /run/nscd /var/lib/sss/pipes /run/nslcd /run/systemd/userdb /run/systemd/resolve
    /run/nvidia-persistenced /run/nvidia-fabricmanager /tmp/nvidia-mps
"""
_SYSTEM_LOGS = ("/dev/log", "/run/systemd/journal")  # nothing that the job does depends on them
_DNS_PORT = 53
_LISTENING = "0A"
_MESSAGE = struct.Struct("=QI52x")  # mmsghdr, as far as the address and its size
_MAX_ADDRESS_BYTES = 128


def service_folders() -> list[str]:
    folders = [*_SERVICES.split(), os.environ.get("CUDA_MPS_PIPE_DIRECTORY")]
    return [os.path.realpath(folder) for folder in folders if folder]


class Sockets:
    def __init__(self, network: bool, shared: Sequence[str]) -> None:
        self._network = network
        self._open_folders = [*service_folders(), *shared]
        self._own_inodes: set[str] = set()
        self._own_paths: set[str] = set()
        self._name_servers = _name_servers()
        self._local = {
            _plain(ip_address(each.address.partition("%")[0]))
            for addresses in psutil.net_if_addrs().values()
            for each in addresses
            if each.family in (socket.AF_INET, socket.AF_INET6)
        }
        self.reached: set[Target] = set()  # own, even if another's socket was there a moment before
        self.calls = ["bind", "listen", "connect"]
        if not network:
            self.calls += ["sendto", "sendmsg", "sendmmsg"]

    def check(self, call: Syscall) -> None:
        if call.name in ("bind", "listen"):
            self._remember(call)
        for address in _addresses(call):
            family = int.from_bytes(address[:2], "little")
            if family == socket.AF_UNIX:
                self._check_unix(call, address[2:])
            elif self._network or call.name == "bind":
                pass
            elif family in (socket.AF_INET, socket.AF_INET6):
                host = ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
                self._check_inet(call, _plain(host), int.from_bytes(address[2:4], "big"))
            elif family not in (socket.AF_UNSPEC, socket.AF_NETLINK):
                raise Denied(errno.ENETUNREACH, Target(f"a socket of family {family}"))

    def _remember(self, call: Syscall) -> None:
        self._own_inodes.add(str(os.stat(_descriptor(call)).st_ino))

    def _check_unix(self, call: Syscall, name: bytes) -> None:
        if name[:1] in (b"", b"\0"):
            if call.name != "bind":
                self._check_abstract(call, name)
            return
        path = call.absolute(os.fsdecode(name.partition(b"\0")[0]))
        if call.name == "bind":
            if not call.sees(path):  # or else the call fails, and the socket there is another's
                self._own_paths |= {path, call.resolved(path)}
        elif path not in self._own_paths:
            real = call.resolved(path)
            if real in self._own_paths or not os.path.exists(real):  # or only the job has it
                return
            escapes.check_socket(real)
            if not (self._network or is_within(real, self._open_folders)):
                target = None if is_within(real, _SYSTEM_LOGS) else Target(path)
                raise Denied(errno.ECONNREFUSED, target)

    def _check_abstract(self, call: Syscall, name: bytes) -> None:
        if name == GUARD_ADDRESS:
            raise Denied(GUARD_ANSWER)
        shown = os.fsdecode(name.replace(b"\0", b"@"))
        if not self._network:
            rows = _table(call, "unix", columns=8)
            inodes = {row[6] for row in rows if row[7:] == [shown]}
            if inodes and not inodes & self._own_inodes:
                raise Denied(errno.ECONNREFUSED, Target(shown.rstrip("@")))

    def _check_inet(self, call: Syscall, host: Address, port: int) -> None:
        if port == _DNS_PORT and host in self._name_servers:
            return
        target = Target(f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}")
        is_tcp = os.getxattr(_descriptor(call), "system.sockprotoname").startswith(b"TCP")
        if not (host.is_loopback or host.is_unspecified or host in self._local):
            # getaddrinfo connects a UDP socket to port 0 of each address, only to sort them.
            raise Denied(errno.ENETUNREACH, target if port else None)
        if not is_tcp:
            self._remember(call)  # sending binds it, and the answer goes there
        inodes = set(_receivers(call, "tcp" if is_tcp else "udp", host, port))
        if inodes - self._own_inodes:
            raise Denied(errno.ECONNREFUSED, target)
        if inodes:
            self.reached.add(target)
        elif is_tcp:  # nothing listens, though a firewall may forward the port
            raise Denied(errno.ECONNREFUSED)


def _descriptor(call: Syscall) -> str:
    return f"/proc/{call.pid}/fd/{call.integer(0)}"


def _addresses(call: Syscall) -> list[bytes]:
    arguments = call.arguments
    places: list[tuple[int, ...]] = []
    if call.name in ("bind", "connect"):
        places = [(arguments[1], call.integer(2))]
    elif call.name == "sendto":
        places = [(arguments[4], call.integer(5))]
    elif call.name == "sendmsg":
        places = [struct.unpack("=QI", call.read(arguments[1], 12))]
    elif call.name == "sendmmsg":
        places = [*_MESSAGE.iter_unpack(call.read(arguments[1], _MESSAGE.size * call.integer(2)))]
    return [call.read(at, min(size, _MAX_ADDRESS_BYTES)) for at, size in places if at and size > 0]


def _receivers(call: Syscall, protocol: str, host: Address, port: int) -> Iterator[str]:
    """Yields the inodes of the sockets that may receive what is sent to this address."""
    for row in (*_table(call, protocol), *_table(call, f"{protocol}6")):
        if row[1].endswith(f":{port:04X}") and (protocol == "udp" or row[3] == _LISTENING):
            words = re.findall(".{8}", row[1].partition(":")[0])
            bound = _plain(ip_address(b"".join(bytes.fromhex(word)[::-1] for word in words)))
            if bound == host or bound.is_unspecified or host.is_unspecified:
                yield row[9]


def _table(call: Syscall, name: str, columns: int = 11) -> list[list[str]]:
    try:
        text = os.fsdecode(Path(f"/proc/{call.pid}/net/{name}").read_bytes())
    except FileNotFoundError:  # a kernel without IPv6
        return []
    return [line.split(None, columns - 1) for line in text.split("\n")[1:] if line]


def _plain(host: Address) -> Address:
    return getattr(host, "ipv4_mapped", None) or host


def _name_servers() -> set[Address]:
    found: set[Address] = set()
    with contextlib.suppress(OSError, ValueError):
        settings = Path("/etc/resolv.conf").read_text()
        for host in re.findall(r"(?m)^nameserver\s+([^\s%]+)", settings):
            found.add(ip_address(host))
    return found
