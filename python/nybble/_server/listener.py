"""The listening socket."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable

from nybble._core import Error
from nybble._open_files import raise_open_file_limit
from nybble._terminal import note

_BACKLOG = 8192  # Linux cuts it to net.core.somaxconn, by default 4096.
_RETRY_SECONDS = 1.0


class Listener:
    """Takes its port at once, so that a taken one shows before the weights load, and listens later."""

    def __init__(self, host: str, port: int) -> None:
        try:
            # A name such as localhost takes its IPv4 address, which more clients try.
            family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            self._socket = socket.socket(family, kind, protocol)
            self._share_port(True)  # With the closing connections of a server that has just stopped.
            self._socket.bind(address)
            self._share_port(False)  # Not with another server that is still loading.
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise Error(f"cannot listen on {host} port {port}: {reason}") from error
        bound_host, bound_port = self._socket.getsockname()[:2]
        self.url = (
            f"http://[{bound_host}]:{bound_port}"
            if ":" in bound_host
            else f"http://{bound_host}:{bound_port}"
        )
        self.is_local = ipaddress.ip_address(bound_host).is_loopback
        self._adoptions: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None

    def start(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        raise_open_file_limit()
        self._share_port(True)
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)
        self._watch(protocol)

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _share_port(self, shares: bool) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shares)

    def _watch(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept_all, protocol)

    def _accept_all(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        """uvloop's own server accepts one connection a turn of the loop, and turns are long under load."""
        loop = asyncio.get_running_loop()
        for _ in range(_BACKLOG):
            try:
                connection, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # Out of descriptors or memory. The backlog keeps the connections.
                note(f"warning: cannot accept a connection for now: {error.strerror}")
                loop.remove_reader(self._socket.fileno())
                self._retry = loop.call_later(_RETRY_SECONDS, self._watch, protocol)
                return
            task = loop.create_task(_adopt(connection, protocol))
            self._adoptions.add(task)
            task.add_done_callback(self._adoptions.discard)


async def _adopt(connection: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
    except OSError:  # The client has already gone.
        connection.close()
