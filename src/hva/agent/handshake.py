"""How a supervisor that dials the launcher, and the launcher, prove to each other that they hold the run's secret.

Each of the three messages has a fixed size, and none gives the secret away:

    hello      supervisor -> launcher   a nonce, signed: a caller without the secret is told nothing
    challenge  launcher -> supervisor   another nonce, and both signed
    answer     supervisor -> launcher   the host's name, signed with both, so that a recording is of no use
"""

import hmac
import os
import socket
import stat
import sys
import time
from pathlib import Path

from hva.files.storage import read_input
from hva.model.errors import LaunchError, UsageError

_NONCE_SIZE = _SIGNATURE_SIZE = 32
_NAME_SIZE = 256
HELLO_SIZE = _NONCE_SIZE + _SIGNATURE_SIZE
ANSWER_SIZE = _NAME_SIZE + _SIGNATURE_SIZE
# For a whole handshake, from the moment that the launcher accepts the connection.
HANDSHAKE_S = 10.0

_LEAST_SECRET_SIZE = 16
# A launcher that is flooded with unauthenticated connections may drop a true supervisor early.
_MOST_RETRIES = 5
_REDIAL_S = 0.25


def read_secret(path: str) -> bytes:
    """Reads the secret from a file, or for `-` from a line of standard input. Raises UsageError."""
    secret = (sys.stdin.buffer.readline(4096) if path == "-" else read_input(path, "secret file", 4096)).strip()
    if len(secret) < _LEAST_SECRET_SIZE:
        raise UsageError(f"{path}: a secret needs at least {_LEAST_SECRET_SIZE} characters; try `openssl rand -hex 32`")
    if path != "-" and Path(path).stat().st_mode & stat.S_IROTH:
        raise UsageError(f"{path}: every user can read this secret; make a new one, with mode 600")
    return secret


def challenge_for(secret: bytes, hello: bytes) -> bytes | None:
    """Returns the challenge that answers a hello, or None if the hello isn't signed with the secret."""
    return (
        _signed(secret, b"challenge" + hello, os.urandom(_NONCE_SIZE)) if _verified(secret, b"knock", hello) else None
    )


def name_in(secret: bytes, challenge: bytes, answer: bytes) -> str | None:
    """Returns the host's name from its answer, or None if that isn't signed with the secret."""
    name = _verified(secret, b"answer" + challenge, answer)
    return name.rstrip(b"\0").decode(errors="replace") if name else None


def dial(address: tuple[str, int], secret: bytes, name: str, patience_s: float) -> socket.socket:
    """Connects to a launcher, which may still be starting. Raises LaunchError."""
    deadline, retries = time.monotonic() + patience_s, 0
    place = f"{address[0]} port {address[1]}"
    while retries < _MOST_RETRIES:
        try:
            connection = socket.create_connection(address, max(min(deadline - time.monotonic(), 30), _REDIAL_S))
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise LaunchError(f"no launcher answers at {place}: {error}") from None
        else:
            if _introduce(connection, secret, name):
                return connection
            connection.close()
            retries += 1
        time.sleep(_REDIAL_S)
    raise LaunchError(f"whatever listens at {place} does not hold this run's secret")


def tune(connection: socket.socket) -> None:
    """Ranks trade small messages in lockstep, which Nagle's algorithm would hold back."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _introduce(connection: socket.socket, secret: bytes, name: str) -> bool:
    hello = _signed(secret, b"knock", os.urandom(_NONCE_SIZE))
    challenge = b""
    try:
        tune(connection)
        connection.sendall(hello)
        while len(challenge) < HELLO_SIZE and (more := connection.recv(HELLO_SIZE - len(challenge))):
            challenge += more
        if not _verified(secret, b"challenge" + hello, challenge):
            return False
        connection.sendall(
            _signed(secret, b"answer" + challenge, os.fsencode(name)[:_NAME_SIZE].ljust(_NAME_SIZE, b"\0"))
        )
    except OSError:
        return False
    return True


def _signed(secret: bytes, context: bytes, body: bytes) -> bytes:
    return body + hmac.digest(secret, context + body, "sha256")


def _verified(secret: bytes, context: bytes, message: bytes) -> bytes | None:
    body = message[:-_SIGNATURE_SIZE]
    return body if hmac.compare_digest(message, _signed(secret, context, body)) else None
