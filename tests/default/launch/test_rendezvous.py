"""Only a supervisor that holds the run's secret gets in, and no other caller can keep it out."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from hva.agent import handshake
from hva.agent.loop import Loop
from hva.launch.rendezvous import MOST_UNAUTHENTICATED, Rendezvous, listen_address
from hva.model.errors import LaunchError
from hva.model.settings import Settings
from support.cli import PATIENCE_S
from support.hosts import SECRET

KEY = SECRET.encode()


class Rig(ExitStack):
    def __init__(self):
        super().__init__()
        self.loop = Loop()
        self.rendezvous = self.enter_context(Rendezvous(self.loop, ("127.0.0.1", 0), KEY, ["a", "b"]))
        self.address = "127.0.0.1", self.rendezvous.port
        self.pool = self.enter_context(ThreadPoolExecutor())

    def serve_during(self, call, *arguments):
        future = self.pool.submit(call, *arguments)
        while not future.done():
            self.loop.turn(0.01)
        self.loop.turn(0)
        return future.result()

    def dial(self, name, secret=KEY):
        return self.enter_context(self.serve_during(handshake.dial, self.address, secret, name, PATIENCE_S))

    def call(self, data=b""):
        caller = self.enter_context(socket.create_connection(self.address, PATIENCE_S))
        caller.sendall(data)
        self.loop.turn(0)
        return caller

    def told(self, caller):
        """All that the rendezvous says before it hangs up."""
        said = b""
        with suppress(ConnectionError):
            while more := self.serve_during(caller.recv, 4096):
                said += more
        return said


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(handshake, "_REDIAL_S", 0.001)
    with Rig() as rig:
        yield rig


def test_a_host_is_known_by_its_name_with_or_without_its_domain(rig):
    rig.dial("a")
    rig.dial("B.cluster.example")
    assert list(rig.rendezvous.arrived) == ["a", "b"]


def test_a_host_that_is_not_expected_or_has_already_come_is_turned_away(rig):
    rig.dial("a")
    assert (rig.told(rig.dial("a")), rig.told(rig.dial("c"))) == (b"", b"")
    assert (list(rig.rendezvous.arrived), list(rig.rendezvous.turned_away)) == (["a"], ["a", "c"])


def test_another_secret_does_not_get_in(rig):
    with pytest.raises(LaunchError, match="does not hold this run's secret"):
        rig.dial("a", KEY + b"x")
    assert not rig.rendezvous.arrived


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n" * 4, b"\xffhva\x7f\xff\xff\xff" + bytes(30_000)], ids=len)
def test_garbage_and_an_oversized_message_are_dropped_and_told_nothing(rig, data):
    assert rig.told(rig.call(data)) == b""
    rig.dial("a")
    assert list(rig.rendezvous.arrived) == ["a"]


def test_a_silent_caller_is_dropped_at_its_deadline(rig, monkeypatch):
    caller = rig.call(b"half a hello")
    monkeypatch.setattr(handshake, "HANDSHAKE_S", 0)
    rig.rendezvous.drop_the_slow()
    assert rig.told(caller) == b""


def test_silent_callers_make_way_and_never_push_out_a_host_that_has_sent_its_hello(rig):
    hello = handshake._signed(KEY, b"knock", bytes(32))
    slow_host = rig.call(hello)
    challenge = rig.serve_during(slow_host.recv, handshake.HELLO_SIZE)
    crowd = [rig.call() for _ in range(3 * MOST_UNAUTHENTICATED)]
    assert rig.told(crowd[0]) == b""
    rig.dial("a")
    rig.serve_during(slow_host.sendall, handshake._signed(KEY, b"answer" + challenge, b"b".ljust(256, b"\0")))
    assert list(rig.rendezvous.arrived) == ["a", "b"]


def test_a_handshake_holds_no_secret_and_is_of_no_use_a_second_time(rig):
    with socket.create_server(("127.0.0.1", 0)) as server:
        dialling = rig.pool.submit(handshake.dial, server.getsockname(), KEY, "a", PATIENCE_S)
        with server.accept()[0] as host:
            hello = host.recv(handshake.HELLO_SIZE)
            host.sendall(challenge := handshake.challenge_for(KEY, hello))
            answer = host.recv(handshake.ANSWER_SIZE)
    dialling.result().close()
    assert handshake.name_in(KEY, challenge, answer) == "a"
    assert KEY not in hello + challenge + answer
    rig.told(rig.call(hello + answer))
    assert not rig.rendezvous.arrived


def test_a_supervisor_does_not_serve_a_launcher_that_lacks_the_secret(rig):
    def echo(server):
        for _ in range(handshake._MOST_RETRIES):
            with server.accept()[0] as host:
                host.sendall(host.recv(handshake.HELLO_SIZE))

    with socket.create_server(("127.0.0.1", 0)) as server:
        rig.pool.submit(echo, server)
        with pytest.raises(LaunchError, match="does not hold this run's secret"):
            handshake.dial(server.getsockname(), KEY, "a", PATIENCE_S)


def test_the_port_is_on_loopback_when_every_host_is_this_machine():
    assert listen_address(Settings(), ["localhost", "127.0.0.2"]) == "127.0.0.1"
    assert listen_address(Settings(), ["localhost", "far"]) == ""


def test_a_port_that_is_taken_is_a_launch_error(rig):
    with pytest.raises(LaunchError, match=f"cannot listen on port {rig.rendezvous.port}"):
        Rendezvous(rig.loop, rig.address, KEY, ["a"])
