"""The lane changes firewall rules and devices, so it runs only in its own throw-away machine."""

import socket

import pytest

from support.forked import ForkedHva
from support.rdma import shell


@pytest.fixture(scope="session", autouse=True)
def _inside_the_vm():
    if socket.gethostname() != "rdma-vm":
        pytest.fail("this lane runs inside its virtual machine: use `make test-rdma`", pytrace=False)


@pytest.fixture
def forked(tmp_path):
    """Saves the ten seconds that a new Python takes here. The healthy run uses the real command, `hva`."""
    return ForkedHva(tmp_path)


class Wire:
    """Loses or damages RoCE packets as they arrive, which leaves both ports ACTIVE."""

    def lose(self, which=""):
        shell(f"nft 'add rule inet wire arrivals udp dport 4791 {which} counter drop'")

    def damage(self, which):
        """Overwrites four bytes of the payload."""
        shell(f"nft 'add rule inet wire arrivals udp dport 4791 meta length > 200 {which} @th,512,32 set 0xdeadbeef'")

    def mend(self):
        shell("nft flush chain inet wire arrivals")

    def has_lost_any(self):
        return "packets 0 " not in shell("nft list chain inet wire arrivals")


@pytest.fixture
def wire():
    shell("nft 'add table inet wire; add chain inet wire arrivals { type filter hook input priority 0; }'")
    yield Wire()
    shell("nft delete table inet wire")
