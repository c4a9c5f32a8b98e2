"""Which of its addresses a rank offers to a peer. gloo's own choice follows the host name, and may be a loopback."""

import ipaddress
import socket
from contextlib import suppress
from typing import Any


def towards_store(store: Any) -> str | None:
    """None if the store is not on the network."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return _towards(store.host) if hasattr(store, "host") else None


def offered(own: str | None, peers: str | None) -> str | None:
    """From both ranks' addresses towards the store. None leaves it to gloo."""
    if _is_external(own):
        return own
    return _towards(str(peers)) if _is_external(peers) else None  # the store is on this rank's own host


def _is_external(address: str | None) -> bool:
    return address is not None and not ipaddress.ip_address(address).is_loopback


def _towards(host: str) -> str | None:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return None
