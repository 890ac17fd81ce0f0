"""gloo's network interface. The routing table is made up, and the ranks meet on loopback."""

import os
import socket
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_ranks
from truetune.parallel import interface, meeting, mesh
from truetune.recipe.schema import Parallel

VARIABLE = "GLOO_SOCKET_IFNAME"
# What each node has, and its own address towards others. The first node resolves its name to loopback.
NODES = [
    (
        {"lo": ["127.0.0.1"], "eth0": ["192.0.2.1"], "ib0": ["198.51.100.1"]},
        {"first": "127.0.0.1", "198.51.100.2": "198.51.100.1"},
    ),
    ({"lo": ["127.0.0.1"], "eth0": ["192.0.2.2"], "ib1": ["198.51.100.2"]}, {"first": "198.51.100.2"}),
]


def network(interfaces, routes):
    """Return a patch that makes up the network interfaces and the routes."""
    entries = {
        name: [SimpleNamespace(family=socket.AF_INET, address=address) for address in addresses]
        for name, addresses in interfaces.items()
    }
    return mock.patch.multiple(
        interface, psutil=SimpleNamespace(net_if_addrs=lambda: entries), _source_address=routes.get
    )


def chosen_on_a_node(folder, is_callers_group, own_setting):
    """Return gloo's interface at the moment when the first group would be made."""
    rank = dist.get_rank()
    os.environ["MASTER_ADDR"] = "first"
    del os.environ[VARIABLE]
    if rank == 1 and own_setting:
        os.environ[VARIABLE] = own_setting
    with network(*NODES[rank]):
        if is_callers_group:
            with mock.patch.object(dist, "new_group", side_effect=InterruptedError), pytest.raises(InterruptedError):
                mesh.join(Parallel(), torch.device("cpu")).__enter__()
            return os.environ.get(VARIABLE)
        rendezvous = iter([(dist.FileStore(str(folder / "store"), 2), rank, 2)])
        with (
            mock.patch.object(dist, "rendezvous", return_value=rendezvous),
            meeting.connecting(timedelta(minutes=1), 1),
        ):
            return os.environ.get(VARIABLE)


@pytest.mark.parametrize(
    ("is_callers_group", "own_setting", "expected"),
    [(False, None, ["ib0", "ib1"]), (True, None, ["ib0", "ib1"]), (False, "eth0", ["ib0", "eth0"])],
)
def test_each_node_takes_the_interface_towards_the_others(tmp_path, is_callers_group, own_setting, expected):
    assert on_ranks(2, chosen_on_a_node, tmp_path, is_callers_group, own_setting) == expected


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop(VARIABLE, None)
        yield os.environ


def test_ranks_on_one_machine_stay_on_loopback(environment):
    environment["MASTER_ADDR"] = "127.0.0.1"
    assert interface.outward_address() is None
    interface.choose(None)
    assert environment[VARIABLE] in ("lo", "lo0")


@pytest.mark.parametrize("routes", [{}, {"first": "192.0.2.2"}])
def test_gloo_is_left_alone_without_a_route_or_a_usable_interface(environment, routes):
    environment["MASTER_ADDR"] = "first"
    with network({"lo": ["127.0.0.1", "192.0.2.2"]}, routes):
        interface.choose(None)
    assert VARIABLE not in environment
