"""Keepalive connections over loopback. `test_elastic.py` cuts a real link."""

import os
import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from harness.collectives.network import Rendezvous
from harness.collectives.rank_info import RankInfo
from harness.collectives.torch_backend import serve_store
from harness.launch.keepalive import Keepalive


@pytest.fixture
def server():
    return serve_store("127.0.0.1", 0)


@pytest.fixture
def opened(server):
    """Opens the connections of a rank that takes itself for one of two machines."""
    with ExitStack() as stack:

        def as_rank(rank):
            client = dist.TCPStore("127.0.0.1", server.port) if rank else server
            store = SimpleNamespace(
                rank_info=RankInfo.among(["first", "second"], rank),
                port=server.port,
                rendezvous=Rendezvous(),
                post=client.set,
                posted=lambda topic, _: client.check([topic]),
                read=lambda topic, _: [client.get(topic)],
            )
            keepalive = stack.enter_context(closing(Keepalive(store, timeout=120)))
            keepalive.open()
            return keepalive

        yield as_rank


def test_a_default_timeout_for_sockets_leaves_torchs_connection_blocking(server, opened):
    socket.setdefaulttimeout(30)
    try:
        opened(1)
    finally:
        socket.setdefaulttimeout(None)
    connections = psutil.Process().net_connections("tcp")
    ours = [each.fd for each in connections if each.raddr and each.raddr.port == server.port]
    assert ours and all(map(os.get_blocking, ours))
    for descriptor in ours:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 120_000


def test_a_rank_is_lost_once_its_end_is_gone(server, opened):
    first, second = opened(0), opened(1)
    server.wait(["keepalive"])
    first.check()
    assert first.lost == {}
    second.close()
    deadline = time.monotonic() + 60
    while not first.lost and time.monotonic() < deadline:
        first.check()
    assert first.lost == {1: "127.0.0.1"}


def test_a_rank_that_cannot_listen_goes_on_unwatched(opened, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(socket, "create_server", refuse)
    first, _ = opened(0), opened(1)
    first.check()
    assert first.lost == {}
