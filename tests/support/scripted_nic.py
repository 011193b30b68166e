"""Answers under the verbs table that move no data: they record what was asked, and complete as a test says."""

import ctypes
import os
import socket
from ipaddress import IPv6Address

from hva.drivers.verbs import structs
from hva.drivers.verbs.constants import PortState
from hva.drivers.verbs.tables import VERBS
from hva.kit.execute import execute
from hva.kit.trial import Trial
from hva.kit.verbs import Nic
from hva.model.facts import HostFacts, Placement, RankSlot
from hva.model.settings import Config, Settings
from hva.model.topology import Port, RdmaNic, Topology
from support.stand_in import address_of, stand_in

QP_NUMBER = 0x51


class ScriptedNic:
    """`ib0`, whose second port is the rank's. It is InfiniBand until a test changes `port`."""

    def __init__(self, monkeypatch):
        self.port = structs.PortAttr(state=PortState.ACTIVE, active_mtu=5, lid=7, link_layer=1, pkey_tbl_len=3)
        self.limits = structs.DeviceAttr(max_cqe=4096, phys_port_cnt=2)
        # What `ibv_query_qp` says, whatever the queue pair was told.
        self.held = {}
        self.gid = IPv6Address("fe80::7").packed
        self.pkeys = [0xFFFF, 0, 0x8012]
        # What `ibv_modify_qp` was given, by state; the ids that were posted; and what the next poll finds.
        self.moves, self.posted, self.completions = {}, [], []
        # The environment in which each queue pair was made.
        self.environs = []
        self.device, self.environ = structs.Device(), {}
        self._name = ctypes.create_string_buffer(b"ib0")
        self._devices = (ctypes.c_void_p * 1)(ctypes.addressof(self.device))
        self.context, self._qp, self._mr = structs.Context(), structs.Qp(qp_num=QP_NUMBER), structs.Mr()
        for op, function in {"post_send": self._post, "post_recv": self._post, "poll_cq": self._poll}.items():
            setattr(self.context.ops, op, address_of(VERBS, op, function))
        frees = ("close_device", "dealloc_pd", "destroy_cq", "destroy_qp", "dereg_mr", "free_device_list")
        functions = dict.fromkeys(frees, lambda handle: 0) | {
            "get_device_list": lambda count: _give(count, 1) or ctypes.addressof(self._devices),
            "get_device_name": lambda device: ctypes.addressof(self._name),
            "open_device": lambda device: ctypes.addressof(self.context),
            "query_device": lambda _, out: _give(out, self.limits),
            "query_port": lambda _, port, out: _give(out, self.port if port == 2 else structs.PortAttr()),
            "query_gid": lambda _, port, index, out: _give(out, structs.Gid.from_buffer_copy(self.gid)),
            "query_pkey": lambda _, port, index, out: _give(out, socket.htons(self.pkeys[index])),
            "alloc_pd": lambda context: 2,
            "create_cq": lambda *arguments: 3,
            "create_qp": self._create_qp,
            "query_qp": lambda _, out, mask, init: _give(out, structs.QpAttr(**self.held)),
            "reg_mr": lambda *arguments: ctypes.addressof(self._mr),
            "modify_qp.init": self._modify,
        }
        stand_in(VERBS, functions, monkeypatch.setattr)

    def run(self, body, *, seed=0, link=None, **config):
        """The result of a check whose body is given the Nic."""
        nics = (RdmaNic(name="ib0", uverbs="uverbs0", ports=(Port(number=2),)),)
        facts = HostFacts(name="node", topology=Topology(nics=nics, environ=self.environ))
        slot = RankSlot(rank=0, host="node", worker_index=0, placement=Placement(hca="ib0", port=2, gid_index=3))
        trial = Trial("scripted", Settings(config=Config(**config), seed=seed), facts, slot, link)
        return execute(lambda trial: body(trial.fixture(Nic)), trial)

    def complete(self, position, **fields):
        """Queues a completion for the request that was posted at that position."""
        self.completions.append(structs.Wc(**{"wr_id": self.posted[position], "qp_num": QP_NUMBER, **fields}))

    def _create_qp(self, pd, init):
        self.environs.append(dict(os.environ))
        return ctypes.addressof(self._qp)

    def _modify(self, qp, attributes, mask):
        self.moves[attributes[0].qp_state] = structs.QpAttr.from_buffer_copy(attributes[0])
        return 0

    def _post(self, qp, requests, bad):
        address = ctypes.addressof(requests[0])
        while address:
            request = structs.RecvWr.from_address(address)
            self.posted.append(request.wr_id)
            address = request.next
        return 0

    def _poll(self, cq, room, out):
        found, self.completions = self.completions[:room], self.completions[room:]
        for position, completion in enumerate(found):
            out[position] = completion
        return len(found)


def _give(pointer, value):
    pointer[0] = value
    return 0
