"""Chooses the network interface for gloo, which runs beside NCCL on GPUs too.

By default gloo gives its peers the address of this machine's host name. Many machines resolve their own name to a
loopback address, which no other node can reach.
"""

import os
import socket
from ipaddress import ip_address

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9


def outward_address() -> str | None:
    """Return the address from which this node reaches the first node, unless that is a loopback address."""
    address = _source_address(os.environ.get("MASTER_ADDR"))
    return None if address is None or ip_address(address).is_loopback else address


def choose(peer: str | None) -> None:
    """Point gloo at the interface that routes to the first node, unless the user has chosen one.

    `peer` is the outward address of any rank. The first node may reach itself through loopback, and then takes its
    route to that rank. If no rank has one, all are on this machine.
    """
    if os.environ.get(_VARIABLE):
        return
    address = outward_address() or _source_address(peer or os.environ.get("MASTER_ADDR"))
    name = _interface_with(address) if address else None
    if name:
        os.environ[_VARIABLE] = name


def choose_within_group() -> None:
    """Choose the interface where the caller has made the process group. Every rank must call this."""
    if "MASTER_ADDR" in os.environ:
        addresses: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(addresses, outward_address())
        choose(next(filter(None, addresses), None))


def _source_address(host: str | None) -> str | None:
    """Ask the routing table for our address towards `host`. Connecting a UDP socket sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return None
    for family, socket_type, _, _, destination in candidates:
        try:
            with socket.socket(family, socket_type) as udp_socket:
                udp_socket.connect(destination)
                return udp_socket.getsockname()[0]
        except OSError:
            continue  # a name may have an IPv6 address to which there is no route
    return None


def _interface_with(address: str) -> str | None:
    """Return the name of the interface that has `address`, if gloo can use it."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = [
            entry.address.partition("%")[0] for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        if address in addresses:
            # gloo takes an interface's first address, and some sites add a routed one to the loopback interface.
            is_usable = ip_address(addresses[0]).is_loopback == ip_address(address).is_loopback
            return name if is_usable else None
    return None
