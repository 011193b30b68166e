"""A channel finds its messages among heartbeats, and among a login shell's output if it is told to."""

import socket

from hypothesis import given
from hypothesis import strategies as st

from hva.agent.channel import Channel
from hva.agent.loop import Loop


def bytes_sent_by(act):
    ours, theirs = socket.socketpair()
    with theirs:
        channel = Channel(Loop(), (ours.detach(),) * 2, str, print, print)
        act(channel)
        channel.close()
        return theirs.recv(4096)


def received_from(stream, piece, **options):
    """The messages, and then what ended the channel."""
    ours, theirs = socket.socketpair()
    events = []
    channel = Channel(Loop(), (ours.detach(),) * 2, str, events.append, events.append, **options)
    with theirs:
        for start in range(0, len(stream), piece):
            if not channel.closed:
                theirs.sendall(stream[start : start + piece])
                channel.read()
    channel.read()
    return events


MESSAGE = bytes_sent_by(lambda channel: channel.send("\x16hva"))
BEAT = bytes_sent_by(Channel.beat)
noise = st.lists(st.sampled_from([b"Welcome\n", b"\xff", b"\xffhv", b"\0", BEAT])).map(b"".join)


@given(noise, noise, st.integers(1, 40))
def test_noise_before_and_between_messages_is_skipped_however_it_arrives(before, between, piece):
    assert received_from(before + MESSAGE + between + MESSAGE, piece, skip_noise=True) == ["\x16hva", "\x16hva", None]


def test_elsewhere_only_heartbeats_may_come_between_messages():
    events = received_from(BEAT * 9 + MESSAGE + BEAT + MESSAGE + b"Welcome\n", 3)
    assert events == ["\x16hva", "\x16hva", "b'Welcome\\n' is no message"]
