"""The network over which the ranks meet."""

import os
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Interface, ip_address

import psutil

from harness.errors import UsageError


@dataclass(frozen=True)
class Interface:
    """The only network interface that a rank listens on."""

    name: str
    address: str
    netmask: str


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others: rank 0 starts a server, and `share` tells the rest where."""

    peer: str | None = None
    """A host on the network that joins the machines. None if all ranks are on this one."""
    share: Callable[[str], str] = str
    """All ranks call it together, and get what rank 0 gave it."""

    @cached_property
    def interface(self) -> Interface:
        if self.peer is None:
            return loopback()
        return _named(name) if (name := named_interface()) else _towards(self.peer)

    def locate(self, port: int | None) -> tuple[str, int]:
        """The address of rank 0's server. Rank 0 gives its port, and the others None."""
        host, _, shared_port = self.share(f"{self.interface.address}:{port}").rpartition(":")
        return host, int(shared_port)


def named_interface() -> str:
    """The one that the user has chosen, if any."""
    names = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("HOROVOD_GLOO_IFACE", "")
    return names.split(",")[0]


def has_infiniband() -> bool:
    """Judged by the interfaces' names, as NCCL does when it prefers them."""
    return any(each.name.startswith("ib") for each in _interfaces())


def loopback() -> Interface:
    return next(each for each in _interfaces() if ip_address(each.address).is_loopback)


def own_addresses(first: Collection[str]) -> list[IPv4Interface]:
    """Where other machines may reach this one. Any of them that are in `first` come first."""
    interfaces = sorted(_outward(), key=lambda each: each.address not in first)
    return [IPv4Interface((each.address, each.netmask)) for each in interfaces]


def is_this_machine(host: str) -> bool:
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return False  # It may still be a name in ssh's configuration.
    return ip_address(address).is_loopback or any(each.address == address for each in _interfaces())


def _named(name: str) -> Interface:
    for each in _interfaces():
        if each.name == name:
            return each
    raise UsageError(
        f"{socket.gethostname()} has no network interface {name!r} with an IPv4 address. "
        f"Set GLOO_SOCKET_IFNAME to one of: {', '.join(each.name for each in _interfaces())}."
    )


def _towards(host: str) -> Interface:
    """The interface by which other machines of `host`'s network can reach this one."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))  # Sends nothing: it only makes the kernel choose a route.
        except OSError as error:
            raise UsageError(
                f"{socket.gethostname()} has no route to {host}: {error.strerror}. The machines "
                "need an IPv4 network in common; GLOO_SOCKET_IFNAME names its interface."
            ) from None
        source = probe.getsockname()[0]
    # A machine's own name often resolves to loopback, which says nothing of the route.
    return min(_outward(), key=lambda each: each.address != source)


def _outward() -> list[Interface]:
    if outward := [each for each in _interfaces() if not ip_address(each.address).is_loopback]:
        return outward
    raise UsageError(f"{socket.gethostname()} has no IPv4 network to reach other machines by.")


def _interfaces() -> list[Interface]:
    return [
        Interface(name, address.address, address.netmask or "32")
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]
