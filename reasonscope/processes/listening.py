"""Where a server may listen: on loopback, or elsewhere behind a token."""

import errno
import ipaddress
import os
import socket

from reasonscope.errors import UserError

TOKEN_VARIABLE = "REASONSCOPE_TOKEN"


def token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def bind(host: str, port: int, option: str = "--port") -> socket.socket:
    """A listening socket. Call it before slow work, so that a busy port is reported at once."""
    if not is_loopback(host) and not token():
        raise UserError(
            f"Listening on {host or 'every address'} needs a token: set {TOKEN_VARIABLE} to a long "
            "secret, or stay on 127.0.0.1 and forward the port."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use: choose another with {option}.") from None
        raise UserError(
            f"Cannot listen on {host}:{port} ({error}): check --host and {option}."
        ) from None
    # Connections inherit this; without it, small streamed messages wait up to 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
