"""For how long a request lay in its socket before the server read it."""

import socket
import struct
from contextlib import suppress
from typing import Any

# Of Linux's `tcp_info`: the milliseconds since data was last sent, and since it was last received.
_TCP_INFO = struct.Struct("=44xI4xI")
# A larger body may not have fitted in the socket's buffer, so that its end came only once the server read again.
_BUFFERED_BYTES = 32 * 1024


def longest_unread(cycle: Any) -> int | None:
    """In nanoseconds, given uvicorn's record of the request. None if the kernel cannot say."""
    with suppress(AttributeError, OSError, ValueError, struct.error):
        info = cycle.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        if any(info[1:]):  # a sandbox's kernel may fill in nothing but the state
            since_sent, since_received = _TCP_INFO.unpack(info)
            is_whole = int(dict(cycle.scope["headers"]).get(b"content-length", _BUFFERED_BYTES)) < _BUFFERED_BYTES
            return int(since_received if is_whole else since_sent) * 1_000_000
    return None
