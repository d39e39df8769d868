"""The clients that wait for an answer from this process, as Linux tells of its own TCP sockets.

Only the kernel sees every such client, since one may be behind a lock, in a blocked event loop's buffer or not yet
accepted. Nothing is read from a connection, and none of their descriptors is copied or changed.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

MAX_DESCRIPTORS = 1024  # that are looked at, so that the time of a look is bounded
MIN_REQUEST_BYTES = 32  # fewer are a keep-alive ping of WebSocket or HTTP/2
_ESTABLISHED, _LISTENING = 1, 10
# From `struct tcp_info`: state, unacked, last_data_sent, last_data_recv and bytes_received.
_INFO = struct.Struct("=B23xI16xI4xI72xQ")


class _Socket(NamedTuple):
    """One TCP socket of this process."""

    descriptor: int
    port: bytes
    state: int
    backlog: int  # if it listens: the connections that it has not accepted yet
    since_sent: int  # milliseconds
    since_received: int
    received: int  # bytes


class _Ask(NamedTuple):
    """The last thing that a connection sent."""

    received: int  # bytes, in the connection's life
    is_request: bool
    looks: int  # that have found it unanswered


class Connections:
    """The connections of this process's servers, from one look to the next."""

    def __init__(self) -> None:
        self._asks: dict[tuple[int, int], _Ask] = {}  # by descriptor and inode

    def look(self) -> tuple[list[int], int]:
        """For how many nanoseconds each unanswered request has waited, and how many clients are not accepted yet."""
        sockets = [*_own_sockets()]
        backlogs = [(each.port, each.backlog) for each in sockets if each.state == _LISTENING]
        ports, backlog = {port for port, _ in backlogs}, sum(count for _, count in backlogs)
        before, self._asks, unanswered = self._asks, {}, []
        for each in sockets:
            if each.state == _ESTABLISHED and each.port in ports and (key := _identity(each.descriptor)):
                last = before.get(key, _Ask(0, False, 0))
                if each.received != last.received:
                    last = _Ask(each.received, each.received - last.received >= MIN_REQUEST_BYTES, 0)
                ask = self._asks[key] = last._replace(looks=last.looks + 1)
                if ask.is_request and each.since_received <= each.since_sent:
                    unanswered.append((key, each.since_received * 1_000_000))
        # A queue is served within about as many calls as it is long. One that is passed over waits for something else.
        for key, _ in unanswered:
            if self._asks[key].looks > 2 * (len(unanswered) + backlog):
                self._asks[key] = self._asks[key]._replace(is_request=False)
        return [waited for key, waited in unanswered if self._asks[key].is_request], backlog


@cache
def _libc() -> ctypes.PyDLL:
    """Python's own calls need a socket object, and making one can change the descriptor. These keep the GIL."""
    return ctypes.PyDLL(None)


def _descriptors() -> list[int]:
    try:
        return [*map(int, os.listdir("/proc/self/fd")[:MAX_DESCRIPTORS])]
    except OSError:  # the process is out of descriptors, or there is no /proc
        return []


def _own_sockets() -> Iterator[_Socket]:
    libc, info, address, size = _libc(), ctypes.create_string_buffer(_INFO.size), (ctypes.c_char * 4)(), ctypes.c_uint()
    for descriptor in _descriptors():
        size.value = _INFO.size
        has_failed = libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        if not has_failed and size.value == _INFO.size:
            size.value = len(address)  # the family and the port, in IPv4 as in IPv6
            if not libc.getsockname(descriptor, address, ctypes.byref(size)):
                yield _Socket(descriptor, address.raw[2:], *_INFO.unpack(info.raw))


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        return descriptor, os.fstat(descriptor).st_ino
    except OSError:  # another thread has closed it
        return None
