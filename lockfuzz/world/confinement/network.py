"""Lets connections and datagrams reach only a server that the run started, or one that the user allows."""

import errno
import ipaddress
import os
import re
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from lockfuzz.data.constants import O_PATH
from lockfuzz.data.errors import UsageError
from lockfuzz.data.history import BlindSpot
from lockfuzz.world.confinement.effects import SideEffect
from lockfuzz.world.confinement.file_rules import FileRules
from lockfuzz.world.confinement.files import OutsideFiles
from lockfuzz.world.confinement.ruling import Ruling
from lockfuzz.world.kernel import procfs, ptrace
from lockfuzz.world.kernel.syscalls import Spec, as_int
from lockfuzz.world.service import Service
from lockfuzz.world.state.tasks import Entry
from lockfuzz.world.watching.blind_spots import BlindSpots

NEEDS_A_SERVER = 'With needs = "redis" or "postgres", or --needs, lockfuzz starts one and gives the lock its address.'
NO_SERVER = f"It connects to a server that is not there. {NEEDS_A_SERVER}"
_FOREIGN_SERVER = "a socket to a server that lockfuzz did not start"
# The C library looks up users and hosts at these addresses. Workers may reach them, because a lookup changes nothing.
_LOOK_UPS = re.compile(r"(/var)?/run/(nscd|avahi-daemon|systemd/(resolve|userdb))/.*|/var/lib/sss/.*|port 53")
# Programs carry on when a connection to one of these optional services, such as syslog, is refused.
_OPTIONAL = re.compile(r"/dev/log|(/var)?/run/(uuidd/.*|systemd/(notify|journal/.*))")
_LONGEST_ADDRESS = 110
_MMSGHDR_BYTES = 64  # One header in the array that sendmmsg takes.
_UIO_MAXIOV = 1024  # The kernel takes at most this many buffers in one message, or messages in one sendmmsg.


class Address(NamedTuple):
    name: str  # A path for a socket file, `@name` for an abstract socket, or `port N` for an IP address.
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        if not self.host:
            return self.name
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Network:
    def __init__(self, files: OutsideFiles, rules: FileRules, allowed: Iterable[str], blind_spots: BlindSpots) -> None:
        self._files, self._rules = files, rules
        self._allowed = {address for each in allowed for address in _addresses_of(each)}
        self._blind_spots = blind_spots
        self._sink: socket.socket | None = None
        self._long_folder = -1
        self.service: Service | None = None
        self.has_missed_a_server = False  # A worker has connected to an address where nobody listens.

    def close(self) -> None:
        if self._sink:
            self._sink.close()
        if self._long_folder >= 0:
            os.close(self._long_folder)

    def allows(self, address: Address) -> bool:
        return address in self._allowed or (address.name.startswith("/") and self._rules.allows(address.name))

    def is_the_service(self, address: Address) -> bool:
        return self.service is not None and self.service.is_at(address.name) and _is_on_this_machine(address)

    def is_no_part_of_a_lock(self, address: Address) -> bool:
        return self.allows(address) or any(each.fullmatch(address.name) for each in (_LOOK_UPS, _OPTIONAL))

    def rule_on(self, tid: int, spec: Spec, arguments: Entry) -> Ruling | None:
        if spec.family == "send":
            return self._on_sending(tid, spec, arguments)
        address = address_at(tid, arguments[1], arguments[2]) if spec.name != "listen" else None
        if address is None:
            return None
        if spec.name == "bind":
            return self._on_binding(tid, address)
        if moved := self.sandbox_path_of(tid, address):
            return self._at_path(moved)
        if self._may_reach(tid, address):
            return None
        protocol = procfs.protocol_of(tid, as_int(arguments[0]))
        # Connecting a UDP socket sends nothing, and is how programs learn their own address, so it must succeed.
        if protocol.startswith("UDP"):
            return self._to_the_sink(is_version_6=protocol.endswith("6"))
        return self._refuse_connection(tid, address)

    def sandbox_path_of(self, tid: int, address: Address) -> str:
        """Returns the path in the sandbox to which a socket file's address is redirected, or "" if it is not."""
        if not address.name.startswith("/"):
            return ""
        outcome = self._files.by_name(tid, "connect", address.name, SideEffect.LOOKS, True)
        return outcome if isinstance(outcome, str) and self._rules.belongs_to_the_run(outcome) else ""

    def _on_binding(self, tid: int, address: Address) -> Ruling | None:
        if not address.name.startswith("/"):
            return None
        outcome = self._files.by_name(tid, "bind", address.name, SideEffect.CREATES, False)
        if isinstance(outcome, Ruling):
            return Ruling(-errno.EADDRINUSE) if outcome.result == -errno.EEXIST else outcome
        return self._at_path(outcome) if outcome else None

    def _on_sending(self, tid: int, spec: Spec, arguments: Entry) -> Ruling | None:
        """Drops a datagram for an address that workers may not reach, as any can be, and reports it as fully sent."""
        if spec.name == "sendto":
            destinations = [(arguments[4], arguments[5])]
        else:
            count = min(as_int(arguments[2]), _UIO_MAXIOV) if spec.name == "sendmmsg" else 1
            destinations = [ptrace.read_pair(tid, arguments[1] + _MMSGHDR_BYTES * each) for each in range(count)]
        addresses = [address_at(tid, pointer, length) for pointer, length in destinations if pointer]
        if all(address is None or self._may_reach(tid, address) for address in addresses):
            return None
        if spec.name != "sendmsg":
            return Ruling(as_int(arguments[2]))
        table, count = ptrace.read_pair(tid, arguments[1] + 16)
        return Ruling(sum(ptrace.read_pair(tid, table + 16 * each)[1] for each in range(min(count, _UIO_MAXIOV))))

    def _may_reach(self, tid: int, address: Address) -> bool:
        if self.is_the_service(address) or self.allows(address) or _LOOK_UPS.fullmatch(address.name):
            return True
        if address.name.startswith("/"):
            path = self._files.resolve(tid, address.name, follows=True)[0]
            return self._rules.belongs_to_the_run(path) or self._rules.allows(path)
        listeners = _listeners_at(address)
        return bool(listeners) and listeners <= _sockets_of_the_run()

    def _refuse_connection(self, tid: int, address: Address) -> Ruling:
        """Fails a connect. If a server may really be listening there, the lock has a blind spot."""
        is_a_file = address.name.startswith("/")
        is_absent = not os.path.exists(address.name) if is_a_file else _is_on_this_machine(address)
        if _OPTIONAL.fullmatch(address.name):
            pass
        elif is_absent and (is_a_file or not _listeners_at(address)):
            self.has_missed_a_server = True
        else:
            advice = (
                f"Its connection to {address} was refused. {NEEDS_A_SERVER}"
                f" If that server has no part in the lock, pass --allow {address}."
            )
            self._blind_spots.note(BlindSpot(_FOREIGN_SERVER, outlasts=True, advice=advice), tid=tid)
        return Ruling(-errno.ENOENT if is_a_file and is_absent else -errno.ECONNREFUSED)

    def _at_path(self, path: str) -> Ruling:
        """A socket address has little room, so a long path is reached through our descriptor of its folder."""
        if len(os.fsencode(path)) + 3 > _LONGEST_ADDRESS:
            folder, name = os.path.split(path)
            if self._long_folder >= 0:
                os.close(self._long_folder)
            self._long_folder = os.open(folder if os.path.isdir(folder) else os.devnull, O_PATH)
            path = f"/proc/{os.getpid()}/fd/{self._long_folder}/{name}"
        return _at(socket.AF_UNIX, os.fsencode(path) + b"\0")

    def _to_the_sink(self, *, is_version_6: bool) -> Ruling:
        """Returns new arguments for a UDP socket's connect, which point it at a local socket that nobody reads."""
        if not self._sink:
            self._sink = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            self._sink.bind(("127.0.0.1", 0))
        port, loopback = self._sink.getsockname()[1].to_bytes(2), socket.inet_aton("127.0.0.1")
        if is_version_6:
            return _at(socket.AF_INET6, port + bytes(14) + b"\xff\xff" + loopback + bytes(4))
        return _at(socket.AF_INET, port + loopback + bytes(8))


def address_at(tid: int, pointer: int, length: int) -> Address | None:
    """Reads a socket address. Returns None if the kernel is to choose it, or if its family cannot lead to a server."""
    raw = ptrace.read(tid, pointer, min(length & 0xFFFF, _LONGEST_ADDRESS))
    family, rest = int.from_bytes(raw[:2], sys.byteorder), raw[2:]
    if family in (socket.AF_INET, socket.AF_INET6) and (port := int.from_bytes(rest[:2])):
        host = rest[2:6].ljust(4, b"\0") if family == socket.AF_INET else rest[6:22].ljust(16, b"\0")
        return address_of(host, port)
    if family != socket.AF_UNIX or not rest:
        return None
    if rest[0] == 0:
        return Address("@" + os.fsdecode(rest.strip(b"\0")))
    path = os.path.join(os.readlink(f"/proc/{tid}/cwd"), os.fsdecode(rest.partition(b"\0")[0]))
    return Address(os.path.normpath(path))


def address_of(host: str | bytes, port: int) -> Address:
    """`host` is an IP address, as text or as packed bytes."""
    ip = ipaddress.ip_address(host)
    return Address(f"port {port}", str(getattr(ip, "ipv4_mapped", None) or ip), port)


def _addresses_of(allowed: str) -> list[Address]:
    if allowed.startswith("@"):
        return [Address(allowed)]
    host, _, port = allowed.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--allow {allowed}: cannot look up that host: {error}.") from None
    return [address_of(str(each[4][0]), int(port)) for each in found]


def _at(family: int, rest: bytes) -> Ruling:
    """Makes a bind or connect use the socket address that consists of `family` and `rest`."""
    return Ruling(arguments=((1, struct.pack("H", family) + rest), (2, 2 + len(rest))))


def _is_on_this_machine(address: Address) -> bool:
    if not address.host or ipaddress.ip_address(address.host).is_loopback:
        return True
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((address.host, 0))  # Binding succeeds only for an address of this machine.
        return True
    return False


def _listeners_at(address: Address) -> set[str]:
    if not address.host:
        return procfs.abstract_sockets_named(address.name)
    return procfs.sockets_on_port(address.port) if _is_on_this_machine(address) else set()


def _sockets_of_the_run() -> set[str]:
    return {what for pid in procfs.family(os.getpid())[1:] for what in procfs.open_files(pid).values()}
