"""Listens on a socket, and serves until a signal."""

import asyncio
import ctypes
import platform
import signal
import socket
import sys

import uvicorn

from ...custom_ops.errors import InputError
from .access import AccessPolicy
from .app import create_app
from .service import Service

GRACE_SECONDS = 3  # for running requests to finish after a signal
# Longer than clients and load balancers keep an idle connection, so that no request races with its closing.
IDLE_TIMEOUT_SECONDS = 75
_M_ARENA_MAX = -8


def limit_malloc_arenas() -> None:
    """Call it before threads start. glibc gives each thread an arena, which retains its peak size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def resolve_host(host: str) -> str:
    """The address of `host`, preferring IPv4."""
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"The host {host!r} has no address ({error}). Check --host.") from error
    return str(min(addresses, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def create_listener(address: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address}, port {port} ({error.strerror}). Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class Server(uvicorn.Server):
    def __init__(self, service: Service, policy: AccessPolicy) -> None:
        config = uvicorn.Config(
            create_app(service, policy),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            access_log=False,
            log_level="critical",  # its messages may quote a request
            timeout_keep_alive=IDLE_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS + 1,
        )
        super().__init__(config)
        self._service = service

    def run_until_signal(self, listener: socket.socket) -> None:
        for signal_number in (
            signal.SIGINT,
            signal.SIGTERM,
        ):  # uvicorn raises the signal again when it has stopped
            signal.signal(signal_number, self.handle_exit)
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        print(f"Serving {self._service.name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._service.stop)
        await super().shutdown(sockets)
