"""Refuses every name look-up and connection from Python that would leave this machine.

On a CUDA platform, vLLM and FlashInfer may contact outside hosts. Native libraries do not use
Python's sockets, so the environment tells those to stay on the loopback interface.
"""

import functools
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any

from cuda_path.patching import replace

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # A proxy that listens on loopback would carry a request outside.
    "no_proxy": "*",
    "NO_PROXY": "*",
}

refused: list[object] = []
"""Every host that was refused. Callers often swallow the error, so tests look here."""


class OutsideHostError(OSError):
    pass


def _check_host(host: object) -> None:
    name = host.decode() if isinstance(host, bytes) else str(host)
    try:
        allowed = ipaddress.ip_address(name).is_loopback
    except ValueError:
        allowed = name == "localhost"
    if not allowed:
        refused.append(host)
        raise OutsideHostError(f"the CUDA path harness stays on loopback, and refuses {host!r}")


def _guard_lookup(lookup: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(lookup)
    def guarded(host: Any, *args: Any, **kwargs: Any) -> Any:
        # `getnameinfo` takes a (host, port) pair. `getaddrinfo` looks nothing up for None.
        if host is not None:
            _check_host(host[0] if isinstance(host, tuple) else host)
        return lookup(host, *args, **kwargs)

    return guarded


def _guard_method(method: Callable[..., Any], arguments_with_address: int) -> Callable[..., Any]:
    """The address is the last argument of a call that has at least `arguments_with_address`."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any) -> Any:
        if self.family != socket.AF_UNIX and len(args) >= arguments_with_address:
            _check_host(args[-1][0])
        return method(self, *args)

    return guarded


def guard(sockets: Any) -> None:
    """Wrap the functions of `sockets`, which is the `socket` module or a test's imitation of it."""
    for name in "getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo":
        replace(sockets, **{name: _guard_lookup(getattr(sockets, name))})
    for name, count in {"connect": 1, "connect_ex": 1, "sendto": 2, "sendmsg": 4}.items():
        replace(sockets.socket, **{name: _guard_method(getattr(sockets.socket, name), count)})


def install() -> None:
    os.environ.update(ENVIRONMENT)
    guard(socket)
