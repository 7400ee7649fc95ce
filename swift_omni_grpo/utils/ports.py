"""Listens on ports, and reserves one for a process that binds it much later, after its imports."""

import errno
import os
import random
import socket

from swift_omni_grpo.errors import ConfigError

# Below those that Linux, by default, hands to any connection or bind(0) meanwhile, and below torchrun's own.
_PORTS = range(20000, 29000)
_claims: list[socket.socket] = []


def listen(host: str, port: int, remedy: str) -> socket.socket:
    """Return a listening socket, or raise a ConfigError that ends with `remedy`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise ConfigError(f"The server cannot listen on {host}:{port} ({reason}). {remedy}") from error


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def free_port() -> int:
    """Return a free TCP port that no other call returns, here or in another process, while this process lives."""
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        # The UDP port of the same number reserves it: the kernel keeps that exclusive, and it is in no server's way.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _claims.append(claim)
            return port
    raise ConfigError(f"Every port from {_PORTS[0]} to {_PORTS[-1]} is taken. End the processes that hold them.")
