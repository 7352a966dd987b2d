"""The guard is tried on an imitation of the socket module, so a faulty one contacts nothing."""

import socket
from types import SimpleNamespace
from unittest import mock

import pytest

from cuda_path import loopback

LOOKUPS = "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"
METHODS = "connect", "connect_ex", "sendto", "sendmsg"

CALLS = {
    "getaddrinfo": lambda sockets, host: sockets.getaddrinfo(host=host, port=80),
    "gethostbyname": lambda sockets, host: sockets.gethostbyname(host),
    "gethostbyname_ex": lambda sockets, host: sockets.gethostbyname_ex(host),
    "gethostbyaddr": lambda sockets, host: sockets.gethostbyaddr(host),
    "getnameinfo": lambda sockets, host: sockets.getnameinfo((host, 80), 0),
    "connect": lambda sockets, host: sockets.socket().connect((host, 80)),
    "connect_ex": lambda sockets, host: sockets.socket().connect_ex((host, 80)),
    "sendto": lambda sockets, host: sockets.socket().sendto(b"", 0, (host, 80)),
    "sendmsg": lambda sockets, host: sockets.socket().sendmsg([b""], [], 0, (host, 80)),
}


@pytest.fixture
def sockets(monkeypatch):
    """Guarded. `reached` records the calls that the guard lets through."""
    monkeypatch.setattr(loopback, "refused", [])
    reached = mock.Mock()
    imitation = SimpleNamespace(
        reached=reached,
        socket=type("Socket", (), {"family": socket.AF_INET, **dict.fromkeys(METHODS, reached)}),
        **dict.fromkeys(LOOKUPS, reached),
    )
    loopback.guard(imitation)
    return imitation


@pytest.mark.parametrize("call", CALLS)
def test_other_hosts_are_refused(sockets, call):
    hosts = ["host.invalid", b"host.invalid", "127.0.0.1.invalid", "192.0.2.1", "2001:db8::1", ""]
    for host in hosts:
        with pytest.raises(loopback.OutsideHostError):
            CALLS[call](sockets, host)
    sockets.reached.assert_not_called()
    assert loopback.refused == hosts


@pytest.mark.parametrize("call", CALLS)
def test_loopback_is_let_through(sockets, call):
    hosts = ["localhost", "127.0.0.1", b"127.0.0.1", "::1"]
    for host in hosts:
        CALLS[call](sockets, host)
    assert sockets.reached.call_count == len(hosts)


def test_calls_that_name_no_host_are_let_through(sockets):
    sockets.getaddrinfo(None, 80)
    sockets.socket().sendmsg([b""])
    sockets.socket.family = socket.AF_UNIX
    sockets.socket().connect("engine.sock")
    assert sockets.reached.call_count == 3


def test_the_real_socket_module_is_guarded():
    functions = [getattr(socket, name) for name in LOOKUPS]
    functions += [getattr(socket.socket, name) for name in METHODS]
    assert {function.__code__.co_filename for function in functions} == {loopback.__file__}


def test_vllm_does_not_ask_for_nvidias_server(monkeypatch):
    from vllm.utils import flashinfer

    monkeypatch.setattr(flashinfer, "requests", requests := mock.Mock())
    assert not flashinfer.has_nvidia_artifactory()
    requests.get.assert_not_called()
