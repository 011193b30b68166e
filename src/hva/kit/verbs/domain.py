"""A protection domain, what is created in it, and one verified write that shows that a connection works."""

from collections.abc import Callable
from functools import cached_property

from hva.drivers.verbs import structs
from hva.drivers.verbs.constants import Access
from hva.drivers.verbs.tables import VERBS
from hva.kit.pages import Pages
from hva.kit.patterns import POISON, Content, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs.completions import Cq
from hva.kit.verbs.memory import HostRegion, Region, Remote
from hva.kit.verbs.port import Address, Port
from hva.kit.verbs.qp import Qp, Shape
from hva.kit.verbs.work import write
from hva.model.units import KiB

# The access that NCCL asks for.
USUAL_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ
ATOMIC_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
USUAL_SHAPE = Shape()
_CQ_DEPTH = 1024


class Domain:
    """A protection domain. It frees what it made when the check ends, newest first; a failed free fails the check."""

    def __init__(self, port: Port, *, over: "Domain | None" = None) -> None:
        """Allocates one, or with `over` a parent domain, whose queues reach that domain's regions."""
        self.port = port
        self.trial = port.trial
        self._frees: dict[int, str] = {}
        self._psns = self.trial.random(f"psn/{self.trial.slot.rank}")
        if over is None:
            pd = VERBS.call("alloc_pd", port.context)
        else:
            address = structs.ExtendedOps.of(port.context).alloc_parent_domain or 0
            pd = VERBS.call("alloc_parent_domain", port.context, structs.ParentDomainInitAttr(over.pd), at=address)
        self.pd: int = self.own(pd, "dealloc_pd")

    def own(self, handle: int, free: str) -> int:
        """Sees to it that the table's operation `free` is called on the handle, once."""
        self._frees[handle] = free
        self.trial.defer(lambda: self.free(handle))
        return handle

    def free(self, handle: int) -> None:
        """Frees a region, an address handle or a shared receive queue before the check ends."""
        if op := self._frees.pop(handle, None):
            VERBS.call(op, handle)

    def region(
        self,
        size: int,
        content: Content = POISON,
        access: Access = USUAL_ACCESS,
        *,
        misalignment: int = 0,
        iova: int | None = None,
    ) -> HostRegion:
        """Allocates and registers host memory that starts `misalignment` bytes into a page."""
        pages = Pages(self.trial, size, misalignment)
        plain = self.register(pages.pointer, size, access, iova=iova)
        region = HostRegion(**vars(plain), pages=pages, origin=plain.address)
        region.fill(content)
        return region

    def register(self, pointer: int, size: int, access: Access = USUAL_ACCESS, *, iova: int | None = None) -> Region:
        """Registers memory that is already there, on the host or on a GPU."""
        # The header's macro does the same: it sends optional flags to the newer call.
        if iova is None and not access & Access.RELAXED_ORDERING:
            return self.adopt(VERBS.call("reg_mr", self.pd, pointer, size, access), pointer, size)
        iova = pointer if iova is None else iova
        return self.adopt(VERBS.call("reg_mr_iova2", self.pd, pointer, size, iova, access), iova, size)

    def register_dmabuf(self, fd: int, offset: int, size: int, iova: int, access: Access = USUAL_ACCESS) -> Region:
        """Registers a dma-buf. `iova` and `offset` must lie equally far into a page."""
        return self.adopt(VERBS.call("reg_dmabuf_mr", self.pd, offset, size, iova, fd, access), iova, size)

    def adopt(self, handle: int, iova: int, size: int) -> Region:
        """Takes over an `ibv_mr`."""
        keys = structs.Mr.from_address(self.own(handle, "dereg_mr"))
        return Region(iova, size, keys.lkey, keys.rkey, handle)

    @cached_property
    def cq(self) -> Cq:
        """Returns the default completion queue. Queue pairs share it, so any wait sees any error."""
        return Cq(self.port, min(_CQ_DEPTH, self.port.limits.max_cqe))

    def srq(self, depth: int, limit: int = 0) -> int:
        init = structs.SrqInitAttr(attr=structs.SrqAttr(max_wr=depth, max_sge=1, srq_limit=limit))
        return self.own(VERBS.call("create_srq", self.pd, init), "destroy_srq")

    def address_handle(self, there: Address, *, with_header: bool = False) -> int:
        route = self.port.route_to(there, with_header=with_header)
        return self.own(VERBS.call("create_ah", self.pd, route), "destroy_ah")

    def fresh_qp(self, shape: Shape = USUAL_SHAPE) -> Qp:
        """Creates a queue pair in the state RESET."""
        return Qp(self.port, self.pd, shape.cq or self.cq, shape, self._psns.getrandbits(24))

    def qp(self, shape: Shape = USUAL_SHAPE) -> Qp:
        """Creates a queue pair that is ready to connect, or for datagrams, to send."""
        qp = self.fresh_qp(shape)
        qp.initialise()
        return qp

    def connect(self, peer: Peer, shape: Shape = USUAL_SHAPE) -> Qp:
        """Returns our end of a connection to the other rank, which makes the same call."""
        qp = self.qp(shape)
        join(qp, peer)
        return qp

    def loopback(self, shape: Shape = USUAL_SHAPE, *, to: "Domain | None" = None) -> tuple[Qp, Qp]:
        """Returns both ends of a connection within this process. The second is in the domain `to`, or this one."""
        near, far = self.qp(shape), (to or self).qp(shape)
        join_locally(near, far)
        return near, far

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Waits for something other than a completion, such as a flag in memory."""
        self.cq.wait_for(condition, what)


def join(qp: Qp, peer: Peer) -> None:
    """Returns once both ends can receive."""
    qp.connect(peer.exchange(qp.endpoint))
    peer.barrier()


def join_locally(near: Qp, far: Qp) -> None:
    near.connect(far.endpoint)
    far.connect(near.endpoint)


def paired_regions(domain: Domain, peer: Peer, size: int, tag: int = 1) -> tuple[HostRegion, Remote]:
    """Returns our region and the other rank's. The initiator's holds the pattern `tag`; the target's is poisoned."""
    ours = domain.region(size, Pattern(tag) if peer.is_initiator else POISON)
    return ours, peer.exchange(ours.remote)


def write_to_peer(domain: Domain, qp: Qp, peer: Peer, size: int = 4 * KiB, tag: int = 1) -> None:
    """Writes a pattern from the initiator to the target, and verifies it. Both ranks call it."""
    ours, theirs = paired_regions(domain, peer, size, tag)
    if peer.is_initiator:
        qp.run(write(ours, theirs))
    peer.barrier()
    ours.expect(Pattern(tag))


def write_locally(domain: Domain, qp: Qp, target: HostRegion, tag: int = 1) -> None:
    """Writes a pattern through `qp`, which is one end of a loopback, and verifies it."""
    qp.run(write(domain.region(target.size, Pattern(tag)), target.remote))
    target.expect(Pattern(tag))
