"""The port that supervisors dial back to. It is open only until they have all come."""

import select
import socket
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from hva.agent import handshake
from hva.agent.handshake import read_secret
from hva.agent.loop import Loop
from hva.launch.here import is_this_machine
from hva.launch.links import Links
from hva.model.errors import LaunchError
from hva.model.settings import Settings

# Connections that have proven nothing, beyond one for each host. The oldest makes way for a new one.
MOST_UNAUTHENTICATED = 64


@dataclass
class _Caller:
    connection: socket.socket
    since: float = field(default_factory=time.monotonic)
    received: bytes = b""
    # Set once it has sent its hello.
    challenge: bytes | None = None


def listen_address(settings: Settings, addresses: Iterable[str]) -> str:
    """Returns where to listen for hosts with these names or addresses. Empty text means everywhere."""
    return settings.config.listen_address or ("127.0.0.1" if all(map(is_this_machine, addresses)) else "")


class Rendezvous:
    """A context manager. It closes the connections that are left in `arrived`."""

    def __init__(self, loop: Loop, address: tuple[str, int], secret: bytes, hosts: Collection[str]) -> None:
        self._loop, self._secret = loop, secret
        self._expected = {host.lower(): host for host in hosts}
        self._callers: dict[int, _Caller] = {}
        self.arrived: dict[str, socket.socket] = {}
        # The names of those who held the secret, and were not expected or had already come.
        self.turned_away: dict[str, None] = {}
        self._listener = _listen(address)
        self.port: int = self._listener.getsockname()[1]
        loop.watch(self._listener.fileno(), select.POLLIN, self._accept)

    def __enter__(self) -> "Rendezvous":
        return self

    def __exit__(self, *exception: object) -> None:
        self._loop.watch(self._listener.fileno(), select.POLLIN, None)
        waiting = [self._forget(caller) for caller in list(self._callers.values())]
        for connection in (self._listener, *waiting, *self.arrived.values()):
            connection.close()

    def drop_the_slow(self) -> None:
        """Closes the connections that have taken too long to authenticate. Call it now and then."""
        too_old = time.monotonic() - handshake.HANDSHAKE_S
        while (oldest := next(iter(self._callers.values()), None)) and oldest.since < too_old:
            self._forget(oldest).close()

    def hand_over(self, links: Links, why_absent: str) -> None:
        """Attaches the hosts that have come, and gives up the rest."""
        for host in self._expected.values():
            if host in self.arrived and host not in links.lost:
                descriptor = self.arrived.pop(host).detach()
                links.attach(host, (descriptor, descriptor))
            else:
                links.lose(host, why_absent)

    def _accept(self) -> None:
        # Only so many a turn, so that a flood can't keep us from the answers of true supervisors.
        for _ in range(MOST_UNAUTHENTICATED // 2):
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            if len(self._callers) >= len(self._expected) + MOST_UNAUTHENTICATED:
                self._forget(min(self._callers.values(), key=lambda each: each.challenge is not None)).close()
            connection.setblocking(False)
            self._callers[connection.fileno()] = caller = _Caller(connection)
            self._loop.watch(connection.fileno(), select.POLLIN, partial(self._read, caller))
            self._read(caller)

    def _read(self, caller: _Caller) -> None:
        size = handshake.ANSWER_SIZE if caller.challenge else handshake.HELLO_SIZE
        try:
            data = caller.connection.recv(size - len(caller.received))
            caller.received += data
            welcome = data and (len(caller.received) < size or self._go_on(caller))
        except OSError as error:
            welcome = isinstance(error, BlockingIOError)
        if not welcome:
            self._forget(caller).close()

    def _go_on(self, caller: _Caller) -> bool:
        """Acts on a whole message. False if the caller is to be dropped."""
        message, caller.received = caller.received, b""
        if caller.challenge is None:
            caller.challenge = handshake.challenge_for(self._secret, message)
            return bool(caller.challenge and caller.connection.send(caller.challenge) == len(caller.challenge))
        name = handshake.name_in(self._secret, caller.challenge, message)
        if name is None:
            return False
        host = self._expected.get(name.lower()) or self._expected.get(name.lower().partition(".")[0])
        if host is None or host in self.arrived:
            self.turned_away[name] = None
            return False
        handshake.tune(caller.connection)
        self.arrived[host] = self._forget(caller)
        return True

    def _forget(self, caller: _Caller) -> socket.socket:
        self._loop.watch(caller.connection.fileno(), select.POLLIN, None)
        return self._callers.pop(caller.connection.fileno()).connection


def _listen(address: tuple[str, int]) -> socket.socket:
    both = not address[0] and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address[0] else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except (OSError, TypeError) as error:
        raise LaunchError(f"cannot listen on port {address[1]} of {address[0] or 'this machine'}: {error}") from None
    listener.setblocking(False)
    return listener


def await_external(links: Links, hosts: Sequence[str]) -> None:
    """Waits for supervisors that something else has started: mpirun, Kubernetes, or an operator."""
    launcher, limit = links.settings.launcher, links.settings.config.connect_timeout_s
    address = listen_address(links.settings, hosts), launcher.port
    with Rendezvous(links.loop, address, read_secret(launcher.secret_file), hosts) as rendezvous:

        def all_came() -> bool:
            rendezvous.drop_the_slow()
            return len(rendezvous.arrived) == len(hosts)

        links.wait(all_came, limit)
        others = f"; turned away: {', '.join(rendezvous.turned_away)}" if rendezvous.turned_away else ""
        rendezvous.hand_over(
            links, f"no `hva --worker` of that name joined within {limit:g} s (connect_timeout_s){others}"
        )
