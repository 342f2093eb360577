"""The network over which the ranks meet."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from harness.errors import UsageError


@dataclass(frozen=True)
class Interface:
    """The only network interface that a rank listens on."""

    name: str
    address: str


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0 serves the back end's rendezvous, and the others learn from `share` where."""

    interface: Interface
    share: Callable[[str], str]
    """Called once by every rank. Returns what rank 0 gave it."""

    def locate(self, port: int | None) -> tuple[str, int]:
        """The address of rank 0's server. Rank 0 gives its port, and the others None."""
        host, _, shared_port = self.share(f"{self.interface.address}:{port}").rpartition(":")
        return host, int(shared_port)

    def agreeing_on(self, setup: str) -> "Rendezvous":
        """This rendezvous, but refusing a rank whose `setup` is not rank 0's."""

        def share(text: str) -> str:
            theirs, _, shared = self.share(f"{setup}|{text}").partition("|")
            if theirs != setup:
                raise UsageError(
                    f"Rank 0 uses {theirs}, but {socket.gethostname()} would use {setup}. "
                    "Set distributed.backend and resources.device to what all machines have."
                )
            return shared

        return Rendezvous(self.interface, share)


def loopback() -> Interface:
    return next(each for each in _interfaces() if ip_address(each.address).is_loopback)


def interface_named(name: str) -> Interface:
    interfaces = _interfaces()
    for each in interfaces:
        if each.name == name:
            return each
    raise UsageError(
        f"{socket.gethostname()} has no network interface {name!r} with an IPv4 address. "
        f"Set GLOO_SOCKET_IFNAME to one of: {', '.join(each.name for each in interfaces)}."
    )


def interface_towards(host: str) -> Interface:
    """The interface by which other machines of `host`'s network can reach this one."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Sends nothing: it only makes the kernel choose a route.
        source = probe.getsockname()[0]
    outward = [each for each in _interfaces() if not ip_address(each.address).is_loopback]
    # A machine's own name often resolves to loopback, which says nothing of the route.
    candidates = [each for each in outward if each.address == source] or outward
    if not candidates:
        raise UsageError(f"{socket.gethostname()} has no IPv4 network to reach other machines by.")
    return candidates[0]


def is_this_machine(host: str) -> bool:
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return False  # It may still be a name in ssh's configuration.
    return ip_address(address).is_loopback or any(each.address == address for each in _interfaces())


def _interfaces() -> list[Interface]:
    return [
        Interface(name, address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]
